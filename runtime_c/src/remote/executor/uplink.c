// The uplink, through which all of an executor's threads write to the driver.
#include <stdio.h>
#include <unistd.h>

#include "remote/executor/executor.h"

struct dfrt_uplink dfrt_uplink;
_Thread_local uint32_t dfrt_backlog = DFRT_IDLE;

void dfrt_uplink_connect(const dfrt_uplink_transport* transport, dfrt_pipe* pipe) {
  dfrt_watch_forks();
  dfrt_uplink.fork_count = dfrt_fork_count;
  dfrt_uplink.transport = transport;
  dfrt_uplink.pipe = pipe;
}

void dfrt_uplink_die(const char* reason) {
  fprintf(stderr, "dflowc: %s\n", reason);
  _exit(EXIT_FAILURE);
}

void* dfrt_uplink_need(void* allocated) {
  if (allocated == NULL)
    dfrt_uplink_die(
        "the executor has run out"
        " of memory");
  return allocated;
}

dfrt_pipe* dfrt_uplink_begin(dfrt_record_kind kind, uint32_t channel, uint32_t lane) {
  // A UDF has forked, and its child has returned into the runtime.
  if (dfrt_uplink.fork_count != dfrt_fork_count) _exit(EXIT_SUCCESS);
  dfrt_acquire(&dfrt_uplink.lock);
  dfrt_pipe_begin(dfrt_uplink.pipe, (uint16_t)kind, channel, lane);
  return dfrt_uplink.pipe;
}

void dfrt_uplink_end(bool is_forwarded) {
  dfrt_pipe_end(dfrt_uplink.pipe);
  dfrt_uplink.transport->commit(is_forwarded);
  dfrt_unlock(&dfrt_uplink.lock);
}

void dfrt_uplink_flush(void) {
  dfrt_acquire(&dfrt_uplink.lock);
  dfrt_uplink.transport->send(dfrt_backlog == DFRT_IDLE);
  dfrt_unlock(&dfrt_uplink.lock);
}

void dfrt_uplink_flush_now(void) {
  dfrt_acquire(&dfrt_uplink.lock);
  dfrt_uplink.transport->send_now();
  dfrt_unlock(&dfrt_uplink.lock);
}

static void end_and_flush(void) {
  dfrt_uplink_end(false);
  dfrt_uplink_flush();
}

void dfrt_uplink_send(dfrt_record_kind kind, uint32_t channel, const void* body, size_t size) {
  dfrt_pipe* pipe = dfrt_uplink_begin(kind, channel, 0);
  if (size > 0) dfrt_put(pipe, body, size);
  end_and_flush();
}

void dfrt_uplink_go_idle(void) {
  dfrt_backlog = DFRT_IDLE;
  dfrt_acquire(&dfrt_uplink.lock);
  dfrt_uplink.transport->go_idle();
  dfrt_unlock(&dfrt_uplink.lock);
}

dfrt_buffer* dfrt_uplink_get_remote_ref(uint32_t handle) {
  dfrt_acquire(&dfrt_uplink.lock);
  dfrt_buffer* buffer = dfrt_buffer_retain(dfrt_table_get(&dfrt_uplink.remote_refs, handle));
  dfrt_unlock(&dfrt_uplink.lock);
  return buffer;
}

void dfrt_uplink_release_remote_ref(uint32_t handle) {
  dfrt_acquire(&dfrt_uplink.lock);
  dfrt_buffer* object = dfrt_table_take(&dfrt_uplink.remote_refs, handle);
  dfrt_unlock(&dfrt_uplink.lock);
  dfrt_buffer_release(object);
}

void dfrt_hosted_log(const dfrt_replica* replica, int32_t level, const char* text) {
  if (dfrt_uplink.fork_count != dfrt_fork_count) return;
  dfrt_pipe* pipe = dfrt_uplink_begin(DFRT_LOG, replica->flow->graph->address.channel, 0);
  dfrt_put(pipe, &level, sizeof level);
  dfrt_put(pipe, text, strlen(text) + 1);
  end_and_flush();
}

void dfrt_hosted_fail(uint32_t channel, bool is_late, const char* code, const char* message,
                      const char* cause, uint64_t cause_size) {
  dfrt_reply_record record = {
      .fault_code = dfrt_code_of(code), .message_size = strlen(message), .cause_size = cause_size};
  dfrt_pipe* pipe = dfrt_uplink_begin(is_late ? DFRT_LATE_FAULT : DFRT_NOT_OPENED, channel, 0);
  dfrt_put(pipe, &record, sizeof record);
  dfrt_put(pipe, message, record.message_size);
  dfrt_put(pipe, cause, cause_size);
  end_and_flush();
}

void dfrt_hosted_close(uint32_t channel) {
  dfrt_uplink.transport->close(channel);
  dfrt_uplink_send(DFRT_CLOSED, channel, NULL, 0);
}
