#include "remote/driver/backend.h"

#include "remote/driver/driver.h"

static bool load(dfrt_replica* replica) {
  replica->factory = &dfrt_proxy_factory;
  return dfrt_replica_start_worker(replica) != NULL;
}

static bool open_replica(dfrt_replica* replica, dfrt_worker* worker) {
  dfrt_replica_set_states(replica, DFRT_INIT_FLOW_FUNC);
  replica->worker = worker;
  const bool is_open = dfrt_proxy_open(replica);
  replica->worker = NULL;
  if (replica->fault.code != DFLOW_OK) {
    dfrt_replica_fail_start(replica, DFLOW_STATUS_FAILED);
  } else if (is_open && dfrt_replica_settle(replica)) {
    dfrt_replica_started(replica);
  }
  return true;
}

static void close_replica(dfrt_replica* replica, dfrt_worker* worker) {
  replica->worker = worker;
  dfrt_proxy_close(replica);
  dfrt_open_calls_clear(replica);
  replica->worker = NULL;
}

static const dfrt_backend backend = {
    .needs_own_worker = true,
    .create = dfrt_channel_create,
    .destroy = dfrt_channel_free,
    .load = load,
    .open = open_replica,
    .close = close_replica,
    .interrupt = dfrt_channel_interrupt,
    .has_begun_to_close = dfrt_channel_has_begun_to_close,
    .cancel = dfrt_proxy_abort,
    .dequeue = dfrt_origin_dequeue,
    .send = dfrt_origin_send,
    .has_work = dfrt_pipeline_has_work,
    .step = dfrt_pipeline_step,
    .schedule = dfrt_pipeline_schedule,
    .start_step = dfrt_open_calls_start_step,
    .cancel_call = dfrt_open_calls_cancel,
    .take_reply = dfrt_open_calls_take_reply,
};

static const dfrt_executor_hooks hooks = {
    .start = dfrt_manager_start,
    .wired = dfrt_find_chains,
    .drive = dfrt_manager_drive,
    .revoke = dfrt_calls_revoke,
    .stop_forwarding = dfrt_chain_close,
    .closing = dfrt_manager_note_closing,
    .free = dfrt_manager_free,
};

bool dfrt_attach_executors(dfrt_run* run) {
  if (!dfrt_manager_create(run)) return false;
  run->remote_backend = &backend;
  run->executors = &hooks;
  return true;
}
