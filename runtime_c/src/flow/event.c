// What a run tells its host when no caller is asking, and how it stops.
#include <string.h>

#include "flow/internal.h"

void dfrt_post_event(dfrt_flow* flow, dfrt_event* event) {
  dfrt_list_append(&flow->events, event);
  dfrt_notify(&flow->event_signal);
}

void dfrt_post_failure(dfrt_flow* flow, dfrt_event_kind kind, dfrt_failure* failure) {
  if (failure == NULL) {
    dfrt_flow_fail_for_memory(flow);
    return;
  }
  failure->was_noticed = kind == DFRT_EVENT_NOTICE;
  failure->event = (dfrt_event){.kind = kind, .failure = failure};
  dfrt_post_event(flow, &failure->event);
}

void dfrt_post_log(dfrt_flow* flow, uint32_t node, int32_t level, const char* text) {
  dfrt_event* event = flow->unread_logs < DFRT_MAX_UNREAD_LOGS ? malloc(sizeof *event) : NULL;
  char* copy = event != NULL ? strdup(text) : NULL;
  if (copy == NULL) {
    free(event);
    flow->suppressed_logs++;
    return;
  }
  *event = (dfrt_event){.kind = DFRT_EVENT_LOG, .node = node, .level = level, .text = copy};
  flow->unread_logs++;
  dfrt_post_event(flow, event);
}

void dfrt_flow_stop(dfrt_flow* flow) {
  if (flow->is_stopping) return;
  flow->is_stopping = true;
  flow->stopped_at = dfrt_now();
  flow->coarse_stopped_at = dfrt_coarse_now();
  dfrt_flow_revoke(flow);
}

DFRT_NOINLINE void dfrt_flow_fail(dfrt_flow* flow, dfrt_failure* failure) {
  if (flow->is_stopping) {
    if (failure != NULL) dfrt_post_failure(flow, DFRT_EVENT_UNSEEN, failure);
    return;
  }
  flow->failure = failure != NULL ? failure : dfrt_failure_retain(flow->spare_failure);
  flow->failure->is_fatal = true;
  dfrt_flow_stop(flow);
}
