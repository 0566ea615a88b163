// How the host takes a run's events: logs, failures that no caller will receive, and stalls.
#include "run/events.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "run/exchange.h"

bool dfrt_post_barrier(dfrt_run* run, uint64_t token) {
  dfrt_acquire(&run->flow.lock);
  dfrt_event* event = run->flow.is_over ? NULL : malloc(sizeof *event);
  const bool is_posted = event != NULL;
  if (is_posted) {
    *event = (dfrt_event){.kind = DFRT_EVENT_BARRIER, .token = token};
    dfrt_post_event(&run->flow, event);
  }
  dfrt_unlock(&run->flow.lock);
  return is_posted;
}

static bool pop_event(dfrt_run* run, dfrt_event* event) {
  dfrt_event* posted = dfrt_list_pop(&run->flow.events);
  if (posted == NULL) return false;
  *event = *posted;
  if (event->kind == DFRT_EVENT_COMPLETIONS) {
    DFRT_CONTAINER(dfrt_completions, event, posted)->is_posted = false;
  } else if (event->kind == DFRT_EVENT_STALL) {
    run->is_stall_posted = false;
  } else if (event->kind == DFRT_EVENT_LOG || event->kind == DFRT_EVENT_BARRIER) {
    free(posted);
    run->flow.unread_logs -= event->kind == DFRT_EVENT_LOG;
  }
  return true;
}

dflow_code dfrt_next_event(dfrt_run* run, double timeout, dfrt_event* event) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  dflow_code code = DFLOW_OK;
  dfrt_acquire(&run->flow.lock);
  if (run->flow.suppressed_logs > 0 && run->flow.unread_logs == 0) {
    char text[96];
    snprintf(text, sizeof text, "%" PRIu64 " log lines came too fast to be kept", run->flow.suppressed_logs);
    run->flow.suppressed_logs = 0;
    dfrt_post_log(&run->flow, DFRT_NO_NODE, DFLOW_LOG_WARNING, text);
  }
  while (code == DFLOW_OK && !pop_event(run, event)) {
    if (run->flow.is_over) {
      code = DFLOW_E_CLOSED;
    } else if (!dfrt_wait(&run->flow.event_signal, &run->flow.lock, deadline)) {
      code = DFLOW_E_TIMEOUT;
    }
  }
  dfrt_unlock(&run->flow.lock);
  return code;
}

void dfrt_discard_events(dfrt_run* run) {
  dfrt_event event;
  while (pop_event(run, &event)) {
    free(event.text);
    dfrt_failure_release(event.failure);
  }
}
