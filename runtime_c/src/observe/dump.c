#include "observe/dump.h"

#include "local/dispatch.h"
#include "run/run.h"

static void let_calls_start(dfrt_run* run) {
  if (!run->flow.tap.is_full) return;
  run->flow.tap.is_full = false;
  DFRT_EVERY_REPLICA(replica, run) dfrt_schedule(replica);
}

dflow_code dfrt_tap_take(dfrt_run* run, double timeout, dfrt_list* messages) {
  dfrt_tap* tap = &run->flow.tap;
  dfrt_acquire(&run->flow.lock);
  tap->taken_bytes = 0;
  if (tap->waiting_bytes <= dfrt_tap_limit(&run->flow)) let_calls_start(run);
  if (tap->waiting_bytes <= dfrt_tap_limit(&run->flow) / 4 && tap->is_open && !run->flow.is_stopping)
    dfrt_sleep(&tap->signal, &run->flow.lock, dfrt_deadline_in(timeout));
  *messages = tap->messages;
  tap->messages = (dfrt_list){0};
  tap->taken_bytes = tap->waiting_bytes;
  tap->waiting_bytes = 0;
  const bool has_ended = messages->count == 0 && (run->flow.is_stopping || !tap->is_open);
  dfrt_unlock(&run->flow.lock);
  return has_ended ? DFLOW_E_CLOSED : DFLOW_OK;
}

void dfrt_tap_close(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  run->flow.tap.is_open = false;
  dfrt_msg_release_all(&run->flow.tap.messages);
  let_calls_start(run);
  dfrt_unlock(&run->flow.lock);
}
