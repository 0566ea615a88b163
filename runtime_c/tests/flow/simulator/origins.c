// The nodes that keep state between transactions: sources and queue procs, as in src/local/origin.c, and
// windows.
#include "simulator.h"

request* make_request(uint32_t origin, dfrt_domain* domain) {
  const uint32_t id = ++sim.last_ids[origin];
  request* made = &sim.requests[origin][id];
  made->stream_id =
      (int64_t)(sim.stream_id_count > 0 ? mix(sim.seed, id) % sim.stream_id_count : origin % STREAM_IDS);
  made->txn = dfrt_txn_create(domain);
  made->txn->pins++;
  made->txn->has_trans_id = true;
  made->txn->meta = (dflow_meta){.trans_id = id,
                                 .stream_id = made->stream_id,
                                 .flags = chance(80)   ? 0
                                          : chance(30) ? DFLOW_FLAG_SEG
                                                       : DFLOW_FLAG_EOS};
  TRACE("origin %u: offers id %u of stream %d, flags %u\n", origin, id, (int)made->stream_id,
        made->txn->meta.flags);
  return made;
}

static bool add_message(dfrt_txn* txn, uint32_t output, value content) {
  dflow_msg* msg = message_of(content, NULL);
  if (msg == NULL) return false;
  msg->marks = DFRT_MARK_END;
  msg->output = output;
  dfrt_list_append(&txn->messages, msg);
  return true;
}

bool fill_request(dfrt_txn* txn) {
  const uint32_t first = (uint32_t)(txn->domain->streams - sim.flow.streams);
  bool is_whole = true;
  EACH(index, txn->domain->stream_count)
  is_whole &= add_message(txn, index, first_value(first + index, txn->meta.trans_id));
  sim.histories[txn->meta.trans_id].is_disturbed |= !is_whole;
  return is_whole;
}

bool origin_has_work(const processor* self) {
  const dfrt_stage* stage = self->stage;
  const dfrt_domain* domain = &stage->own_domain;
  if (stage->awaited_input != DFRT_NO_INPUT) {
    const dfrt_edge* inlet = &stage->inputs[stage->awaited_input].edge;
    return inlet->queue.count > 0 || dfrt_inlet_has_ended(inlet);
  }
  if (stage->awaits_room) return dfrt_domain_has_room(domain, self->lead.stream_id);
  const bool may_not_wait =
      stage->kind == DFRT_SOURCE && (sim.flow.is_input_closed || sim.graph.overflow != DFRT_BLOCK);
  return !domain->is_exhausted && (may_not_wait || domain->waiting.count == 0);
}

static void end_origin(dfrt_stage* stage) {
  TRACE("call %u: ends\n", index_of(stage));
  stage->own_domain.is_exhausted = true;
  dfrt_mark_domain(&stage->own_domain);
  dfrt_mark_stage(stage);
}

static void step_source(dfrt_stage* stage) {
  const uint32_t origin = MAX_INPUTS + index_of(stage);
  if (sim.flow.is_input_closed || sim.last_ids[origin] == sim.id_counts[origin]) {
    end_origin(stage);
    return;
  }
  dfrt_txn* txn = make_request(origin, &stage->own_domain)->txn;
  if (chance(sim.failures)) {
    txn->is_blank = sim.histories[txn->meta.trans_id].is_disturbed = true;
    txn->is_counted = false;
  } else if (chance(sim.failures) || !fill_request(txn)) {
    txn->is_patient = true;
    dfrt_txn_fail(txn, make_failure(stage, txn->meta.trans_id));
  }
  dfrt_domain_offer(txn);
}

// False if the queue proc must wait for what its stage now says.
static bool may_go_on(processor* self) {
  if (!origin_has_work(self)) {
    dfrt_mark_stage(self->stage);
    return false;
  }
  self->stage->awaited_input = DFRT_NO_INPUT;
  self->stage->awaits_room = false;
  return true;
}

static void give_output(processor* self) {
  dfrt_domain* domain = &self->stage->own_domain;
  const bool sends = self->stage->awaits_room = sim.behaviours[index_of(self->stage)].sends;
  self->stage->next_stream_id = self->lead.stream_id;
  if (sends && !may_go_on(self)) return;
  TRACE("call %u: gives id %d\n", index_of(self->stage), (int)self->output.id);
  dfrt_txn* txn = dfrt_txn_create(domain);
  txn->has_trans_id = true;
  txn->meta = self->lead;
  sim.histories[self->output.id].is_disturbed |= !add_message(txn, 0, self->output);
  self->has_output = false;
  if (!sends) {
    dfrt_domain_offer(txn);
    return;
  }
  dflow_msg* msg = dfrt_list_pop(&txn->messages);
  dfrt_domain_open(txn);
  if (msg != NULL) dfrt_domain_send(domain, 0, msg);
  dfrt_domain_seal(domain);
}

// It may return before its inputs have ended, and then the rest is dropped.
static void end_queue(dfrt_stage* stage) {
  end_origin(stage);
  EACH(port, stage->input_count) {
    dfrt_edge* inlet = &stage->inputs[port].edge;
    EACH(id, dfrt_inlet_has_ended(inlet) ? 0 : MAX_IDS) sim.histories[id].is_disturbed = true;
    while (inlet->queue.count > 0) dfrt_msg_release(dfrt_inlet_take(inlet, DFRT_DROPPED));
  }
}

// A queue proc passes on each message that it reads.
static void take_input(processor* self) {
  dfrt_stage* stage = self->stage;
  bool has_more = false;
  EACH(port, stage->input_count) has_more |= !dfrt_inlet_has_ended(&stage->inputs[port].edge);
  stage->awaited_input = self->step;
  if (!may_go_on(self)) return;
  dfrt_edge* inlet = &stage->inputs[self->step].edge;
  if (inlet->queue.count == 0 || sim.behaviours[index_of(stage)].reads_in_step)
    self->step = (self->step + 1) % stage->input_count;
  if (!has_more || (chance(sim.failures) && chance(30))) {
    end_queue(stage);
    return;
  }
  if (inlet->queue.count == 0) return;
  dflow_msg* msg = dfrt_inlet_take(inlet, DFRT_FINISHED);
  self->output = value_of(msg);
  self->lead = msg->meta;
  self->has_output = true;
  TRACE("call %u: takes id %d from input %u\n", index_of(stage), (int)self->lead.trans_id, inlet->index);
  dfrt_msg_release(msg);
}

void step_origin(processor* self) {
  if (self->stage->kind == DFRT_SOURCE) {
    step_source(self->stage);
  } else {
    (self->has_output ? give_output : take_input)(self);
  }
}

bool call_window(processor* self, const dfrt_task* task) {
  const behaviour* how = &sim.behaviours[index_of(self->stage)];
  const int64_t stream_id = task->lead->meta.stream_id;
  window* own = &self->windows[stream_id];
  if (sim.flow.is_stopping) return false;
  if (task->argument_count > 0) {
    check_flags(self->stage, stream_id, task->lead->meta.trans_id);
    if (own->count == 0)
      *own = (window){.first_id = task->lead->meta.trans_id, .deadline = task->time + how->window_time};
    if (how->holds && task->activation != NULL) (own->held[own->count] = task->txn)->holds++;
    own->count++;
  }
  window* full = own;
  EACH(other, task->flush == DFLOW_FLUSH_ANY ? STREAM_IDS : 0) {
    if (self->windows[other].count > 0) full = &self->windows[other];
  }
  const bool is_flushed =
      task->flush == DFLOW_FLUSH_DUE ? own->deadline <= task->time : task->flush != DFLOW_FLUSH_NONE;
  const bool goes_out = full->count == how->most_items || (full->count > 0 && is_flushed);
  for (; goes_out && full->count > 0; full->count--) {
    if (full->held[full->count - 1] != NULL)
      dfrt_txn_release_hold(full->held[full->count - 1], DFRT_FINISHED);
  }
  if (how->window_time > 0)
    dfrt_window_set_deadline(self->stage, stream_id, own->count > 0 ? own->deadline : DFRT_NEVER);
  return goes_out;
}
