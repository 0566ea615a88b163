// What a run has to tell its host when no caller is asking.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

void dfrt_post_event(dfrt_run* run, dfrt_event* event) {
  dfrt_list_append(&run->events, event);
  dfrt_notify(&run->event_signal);
}

void dfrt_post_failure(dfrt_run* run, dfrt_event_kind kind, dfrt_failure* failure) {
  if (failure == NULL) {
    dfrt_run_fail_for_memory(run);
    return;
  }
  failure->was_noticed = kind == DFRT_EVENT_NOTICE;
  failure->event = (dfrt_event){.kind = kind, .failure = failure};
  dfrt_post_event(run, &failure->event);
}

void dfrt_post_log(dfrt_run* run, uint32_t node, int32_t level, const char* text) {
  dfrt_event* event = run->unread_logs < DFRT_MAX_UNREAD_LOGS ? malloc(sizeof *event) : NULL;
  char* copy = event != NULL ? strdup(text) : NULL;
  if (copy == NULL) {
    free(event);
    run->suppressed_logs++;
    return;
  }
  *event = (dfrt_event){.kind = DFRT_EVENT_LOG, .node = node, .level = level, .text = copy};
  run->unread_logs++;
  dfrt_post_event(run, event);
}

void dfrt_log(dfrt_replica* replica, int32_t level, const char* text) {
  if (replica == NULL) replica = dfrt_current_node();
  if (replica == NULL) {
    // A thread of the library's own belongs to no run.
    if (level >= DFLOW_LOG_WARNING) fprintf(stderr, "%s\n", text);
    return;
  }
  if (replica->run->is_in_executor) {
    dfrt_hosted_log(replica, level, text);
    return;
  }
  dfrt_acquire(&replica->run->lock);
  dfrt_post_log(replica->run, replica->index, level, text);
  dfrt_unlock(&replica->run->lock);
}

bool dfrt_post_barrier(dfrt_run* run, uint64_t token) {
  dfrt_acquire(&run->lock);
  dfrt_event* event = run->is_over ? NULL : malloc(sizeof *event);
  const bool is_posted = event != NULL;
  if (is_posted) {
    *event = (dfrt_event){.kind = DFRT_EVENT_BARRIER, .token = token};
    dfrt_post_event(run, event);
  }
  dfrt_unlock(&run->lock);
  return is_posted;
}

static bool pop_event(dfrt_run* run, dfrt_event* event) {
  dfrt_event* posted = dfrt_list_pop(&run->events);
  if (posted == NULL) return false;
  *event = *posted;
  if (event->kind == DFRT_EVENT_ANSWER) {
    ((dfrt_txn*)((char*)posted - offsetof(dfrt_txn, event)))->is_announced = false;
  } else if (event->kind == DFRT_EVENT_STALL) {
    run->is_stall_posted = false;
  } else if (event->kind == DFRT_EVENT_LOG || event->kind == DFRT_EVENT_BARRIER) {
    free(posted);
    run->unread_logs -= event->kind == DFRT_EVENT_LOG;
  }
  return true;
}

dflow_code dfrt_next_event(dfrt_run* run, double timeout, dfrt_event* event) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  dflow_code code = DFLOW_OK;
  dfrt_acquire(&run->lock);
  if (run->suppressed_logs > 0 && run->unread_logs == 0) {
    char text[96];
    snprintf(text, sizeof text, "%" PRIu64 " log lines came too fast to be kept", run->suppressed_logs);
    run->suppressed_logs = 0;
    dfrt_post_log(run, DFRT_NO_NODE, DFLOW_LOG_WARNING, text);
  }
  while (code == DFLOW_OK && !pop_event(run, event)) {
    if (run->is_over) {
      code = DFLOW_E_CLOSED;
    } else if (!dfrt_wait(&run->event_signal, &run->lock, deadline)) {
      code = DFLOW_E_TIMEOUT;
    }
  }
  dfrt_unlock(&run->lock);
  return code;
}

void dfrt_discard_events(dfrt_run* run) {
  dfrt_event event;
  while (pop_event(run, &event)) {
    free(event.text);
    dfrt_failure_release(event.failure);
  }
}
