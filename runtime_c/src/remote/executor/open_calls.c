// A hosted replica that has an event loop: it opens each call as it arrives, and replies as each step ends.
// The driver's side is driver/open_calls.c. Functions here hold the run's lock.
//
// An event loop cannot wait on a doorbell. So a watcher thread does, and wakes the loop.
#include "base/map.h"
#include "local/event_loop.h"
#include "local/interpreter.h"
#include "remote/executor/executor.h"

typedef struct hosted_loop {
  dfrt_hosted_lane* lane;
  dfrt_map calls;  // of `known_call`, by id
  dfrt_signal signal;
  bool is_ring_unread;  // the watcher has woken the loop, and waits until that has looked
  bool is_watched;
  atomic_bool is_ending;
} hosted_loop;

typedef struct known_call {
  dfrt_entry entry;
  dfrt_open_call* call;
  dfrt_call_record record;
  dfrt_hosted_call hosted;
} known_call;

static _Thread_local hosted_loop* own_loop;

static bool has_news(const void* argument) {
  const hosted_loop* self = argument;
  return dfrt_ring_has_data(&self->lane->memory->ring) || atomic_load(&self->is_ending);
}

static void watch(dfrt_worker* thread) {
  hosted_loop* self = thread->owner;
  dfrt_lock* lock = &self->lane->replica->flow->lock;
  while (!atomic_load(&self->is_ending)) {
    dfrt_unlock(lock);
    dfrt_doorbell_await(&self->lane->memory->doorbell, has_news, self);
    dfrt_acquire(lock);
    self->is_ring_unread = true;
    dfrt_worker_wake(self->lane->worker);
    while (self->is_ring_unread && !atomic_load(&self->is_ending))
      dfrt_sleep(&self->signal, lock, DFRT_NEVER);
  }
  self->is_watched = false;
  dfrt_notify(&self->signal);
}

static void serve(dfrt_hosted_lane* lane) {
  hosted_loop self = {.lane = lane, .is_watched = true};
  own_loop = &self;
  if (dfrt_start_thread(lane->replica->scheduler, DFRT_SERVICE, watch, &self) == NULL)
    dfrt_uplink_die("the system has no thread for the executor");
  dfrt_loop_run(lane->worker);
  if (!lane->is_closed) dfrt_uplink_die("the executor could not run an event loop");
  atomic_store(&self.is_ending, true);
  dfrt_doorbell_force(&lane->memory->doorbell);
  dfrt_notify(&self.signal);
  while (self.is_watched) dfrt_sleep(&self.signal, &lane->replica->flow->lock, DFRT_NEVER);
  dfrt_map_clear(&self.calls);
  own_loop = NULL;
}

void dfrt_hosted_serve_loop(dfrt_worker* worker) { dfrt_hosted_with_lane(worker, serve); }

// Spends one step of the call's credit, if it may.
static bool begin_step(dfrt_open_call* call) {
  if (call->is_cancelled || call->task->is_overdue || call->credit <= call->reserve) return false;
  call->credit--;
  call->reserve = 0;
  dfrt_open_call_run(call);
  return true;
}

static uint64_t staged_size(const dfrt_task* task) {
  uint64_t size = 0;
  for (uint32_t output = 0; output < task->stage->desc->output_count; output++) {
    DFRT_EACH(dflow_msg, msg, &task->staged[output]) size += dfrt_wire_size(msg);
  }
  return size;
}

// What the driver must learn of an item before the generator makes the next.
static void note_item(dfrt_open_call* call, bool is_refused) {
  dfrt_task* task = call->task;
  if (task->stage->kind == DFRT_SOURCE) task->lead->meta.trans_id++;
  if (staged_size(task) > call->item_limit) call->reserve = call->window;
  // The driver will cancel a generator whose item was refused. Only a source goes on.
  if (is_refused && task->stage->kind != DFRT_SOURCE) call->reserve = UINT32_MAX;
  if (!call->is_cancelled) dfrt_open_call_pause(call);
}

bool dfrt_hosted_end_step(dfrt_open_call* call, int32_t status, dfrt_worker* worker) {
  (void)worker;
  hosted_loop* self = own_loop;
  dfrt_task* task = call->task;
  known_call* known = dfrt_map_find(&self->calls, call->id);
  const bool has_yielded = task->has_yielded = task->status == DFRT_STATUS_YIELDED;
  const dfrt_reply_record record = {
      .tag = known->record.tag, .status = status, .span = call->processor->span, .has_yielded = has_yielded};
  dfrt_hosted_make_portable(self->lane, task);
  if (has_yielded) note_item(call, status != DFLOW_STATUS_OK || task->fault.code != DFLOW_OK);
  dfrt_hosted_reply(self->lane, task, record);
  if (!has_yielded) {
    dfrt_hosted_call_end(task);
    dfrt_map_delete(&self->calls, known);
    dfrt_open_call_free(call);
    dfrt_task_free(task);
  }
  dfrt_uplink_flush();
  return has_yielded && begin_step(call);
}

static void open_call(hosted_loop* self, dfrt_cursor* body) {
  dfrt_call_record record;
  dfrt_task* task = dfrt_hosted_get_task(self->lane, body, &record);
  dfrt_open_call* call = dfrt_uplink_need(dfrt_open_call_create(dfrt_task_processor(task), task));
  known_call* known = dfrt_uplink_need(dfrt_map_add(&self->calls, record.tag.id, sizeof *known));
  known->call = call;
  known->record = record;
  known->hosted = (dfrt_hosted_call){.lane = self->lane, .record = &known->record};
  task->hosted = &known->hosted;
  call->id = record.tag.id;
  call->credit = call->window = record.window;
  call->item_limit = record.item_limit;
  dfrt_open_call_run(call);
  dfrt_uplink.transport->claim(self->lane, &record, true);
  if (task->fault.code == DFLOW_OK) {
    dfrt_loop_start_step(call, self->lane->worker);
  } else {
    call->processor->span = (dfrt_span){0};
    dfrt_hosted_end_step(call, DFLOW_STATUS_FAILED, self->lane->worker);
  }
}

static void cancel(dfrt_open_call* call, dfrt_worker* worker) {
  if (call->is_cancelled) return;
  call->is_cancelled = true;
  dfrt_open_call_run(call);
  dfrt_loop_cancel(call, worker);
}

// A record for a call that has ended has crossed its last reply.
static void steer(hosted_loop* self, dfrt_record_kind kind, dfrt_cursor* body) {
  dfrt_call_record record;
  const known_call* known =
      dfrt_get(body, &record, sizeof record) ? dfrt_map_find(&self->calls, record.tag.id) : NULL;
  if (known == NULL) return;
  dfrt_open_call* call = known->call;
  if (kind == DFRT_ABORT) {
    cancel(call, self->lane->worker);
    return;
  }
  call->credit++;
  if (!call->is_running && begin_step(call)) dfrt_loop_start_step(call, self->lane->worker);
}

static void close_lane(dfrt_hosted_lane* lane) {
  lane->is_closed = true;
  DFRT_EACH_OPEN_CALL(call, lane->replica) cancel(call, lane->worker);
  dfrt_flow_stop(lane->replica->flow);
}

// Those that have timed out are due.
static bool cancel_overdue_call(const dfrt_hosted_lane* lane) {
  DFRT_EACH_PROCESSOR(each, lane->replica) {
    if (each->due_calls.count == 0) continue;
    cancel(dfrt_list_first(&each->due_calls), lane->worker);
    return true;
  }
  return false;
}

bool dfrt_hosted_poll(dfrt_worker* worker) {
  (void)worker;
  hosted_loop* self = own_loop;
  dfrt_hosted_lane* lane = self->lane;
  dfrt_record record;
  dfrt_cursor body;
  if (lane->is_closed) return false;
  if (cancel_overdue_call(lane)) return true;
  while (!dfrt_pipe_next(&lane->pipe, &record, &body)) {
    if (!lane->pipe.is_broken && !dfrt_ring_has_data(&lane->memory->ring)) {
      self->is_ring_unread = false;
      dfrt_notify(&self->signal);
      return false;
    }
    dfrt_hosted_read_ring(lane);
  }
  if (record.kind == DFRT_CALL) open_call(self, &body);
  if (record.kind == DFRT_RESUME || record.kind == DFRT_ABORT) steer(self, record.kind, &body);
  if (record.kind == DFRT_RELEASE_REF) dfrt_hosted_release_ref(lane, &body);
  if (record.kind == DFRT_CLOSE) close_lane(lane);
  return true;
}
