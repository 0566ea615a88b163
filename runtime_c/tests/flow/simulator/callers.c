// What the run's callers do, as in src/run: they submit, read, cancel, and replace a node's code.
#include "simulator.h"

static void submit(void* subject) {
  dfrt_flow* flow = &sim.flow;
  const uint32_t origin = (uint32_t)((dfrt_domain*)subject - flow->input_domains);
  if (flow->feeding == DFRT_NOT_FED &&
      (flow->feeding = sim.is_fed_alone ? DFRT_FED_ALONE : DFRT_FED_WHOLE) == DFRT_FED_ALONE)
    dfrt_wire(flow);
  request* made = make_request(origin, subject);
  dfrt_txn* txn = made->txn;
  txn->has_ticket = true;
  txn->delivery = flow->is_answering ? (dfrt_delivery)(mix(sim.seed, sim.seed % 2 * txn->meta.trans_id) % 3)
                                     : DFRT_PULLED;
  txn->is_patient = txn->delivery == DFRT_AWAITED && chance(20);
  made->is_unread = txn->delivery == DFRT_STREAMED && chance(sim.hangs * 3);
  TRACE("  for delivery %d%s\n", txn->delivery, made->is_unread ? ", unread" : "");
  fill_request(txn);
  dfrt_domain_offer(txn);
  if (chance(sim.cancellations)) dfrt_txn_set_timeout(txn, sim.now + 1000 * below(100));
  if (txn->is_patient && chance(30)) dfrt_txn_hurry(txn);
  // A caller that pushes before it pulls anything.
  made->is_pushing = txn->delivery == DFRT_PULLED && !txn->is_answered && sim.reader_speed == 0;
  if (made->is_pushing) dfrt_begin_wait(flow, DFRT_PUSHER);
}

static void receive_failure(dfrt_failure* failure) {
  EACH(index, sim.untold_count) {
    if (sim.untold[index] == failure) sim.untold[index--] = sim.untold[--sim.untold_count];
  }
  dfrt_failure_release(failure);
}

static void receive(dflow_msg* result) {
  const value content = value_of(result);
  EXPECT(content.hash == 0 || content.id == result->meta.trans_id);
  sim.histories[content.id].results[result->output] += content.hash;
  dfrt_msg_release(result);
}

static bool has_sample(const dfrt_txn* txn) {
  return txn->delivery == DFRT_STREAMED && txn->sequence != 0 && txn->messages.count > 0;
}

static void take_answer(void* subject) {
  request* own = subject;
  dfrt_txn* txn = own->txn;
  TRACE("caller: reads id %d\n", (int)txn->meta.trans_id);
  if (has_sample(txn)) {
    dfrt_txn_set_waiter(txn, false);
    receive(dfrt_txn_take_result(txn));
    return;
  }
  if (!txn->is_answered) {
    dfrt_txn_set_waiter(txn, true);
    return;
  }
  check_answer(txn);
  if (own->is_pushing) dfrt_end_wait(&sim.flow, DFRT_PUSHER);
  if (txn->phase == DFRT_TXN_FINISHED) {
    while (txn->messages.count > 0) receive(dfrt_list_pop(&txn->messages));
    receive_failure(dfrt_txn_take_failure(txn));
  }
  dfrt_txn_drop_ticket(txn);
}

static bool pull(uint32_t output) {
  dflow_msg* sample = NULL;
  dfrt_failure* failure = NULL;
  if (!dfrt_output_take(&sim.flow, output, &sample, &failure)) return false;
  TRACE("caller: pulls #%d\n", sample != NULL ? (int)sample->sequence : -1);
  if (sample != NULL) {
    check_sample(sample);
    receive(sample);
  } else {
    check_pulled_failure(failure);
    receive_failure(failure);
  }
  return true;
}

static void pull_some(void* subject) {
  (void)subject;
  pull(sim.graph.output_count > 0 && chance(50) ? below(sim.graph.output_count) : DFRT_ANY_OUTPUT);
}

// Takes the output's next sample, or waits for it.
static void pull_favourite(void* subject) {
  dfrt_edge* output = subject;
  const bool must_wait = !pull(output->index);
  if (must_wait == sim.is_pulling) return;
  output->pullers = sim.is_pulling = must_wait;
  (must_wait ? dfrt_begin_wait : dfrt_end_wait)(&sim.flow, DFRT_PULLER);
}

static void cancel(void* subject) {
  dfrt_txn* txn = ((request*)subject)->txn;
  TRACE("caller: cancels id %d\n", (int)txn->meta.trans_id);
  dfrt_txn_give_up(txn, DFLOW_E_DROPPED);
}

static void cancel_stream(void* subject) {
  const int64_t stream_id = ((request*)subject)->stream_id;
  TRACE("caller: cancels stream %d\n", (int)stream_id);
  EACH(origin, MAX_ORIGINS) {
    for (uint32_t id = 1; id <= sim.last_ids[origin]; id++)
      sim.histories[id].is_disturbed |=
          !sim.flow.is_answering && sim.requests[origin][id].stream_id == stream_id;
  }
  dfrt_flow_cancel_stream(&sim.flow, stream_id);
  EXPECT(dfrt_flow_cancel_stream(&sim.flow, stream_id) == 0);
}

static void toggle_gates(void* subject) {
  sim.flow.is_replacing = sim.gated == NULL;
  sim.gated = sim.flow.is_replacing ? subject : NULL;
  TRACE("call %u: gates %s\n", index_of(subject), sim.flow.is_replacing ? "close" : "open");
  if (!sim.flow.is_replacing && ((dfrt_stage*)subject)->sessions != NULL) forget_objects(subject);
  dfrt_set_gates(subject, sim.flow.is_replacing);
  (sim.flow.is_replacing ? dfrt_begin_wait : dfrt_end_wait)(&sim.flow, DFRT_DRAINER);
}

static void propose_gates(bool may_disturb) {
  bool is_drained = sim.gated != NULL;
  for (const dfrt_stage* stage = sim.gated; stage != NULL; stage = stage->next_of_node)
    is_drained &= dfrt_stage_is_drained(stage);
  if (is_drained) propose(4, toggle_gates, sim.gated);
  if (!may_disturb || sim.gated != NULL || sim.flow.feeding == DFRT_NOT_FED) return;
  const processor* first = sim.replicas[below(sim.graph.node_count)]->processors[0];
  if (first != NULL && first->stage->kind == DFRT_PLAIN) propose(4, toggle_gates, first->stage);
}

void propose_callers(void) {
  dfrt_flow* flow = &sim.flow;
  const uint32_t reader_speed = sim.reader_speed > 0 || sim.is_stalling ? sim.reader_speed : 8;
  const bool may_disturb = chance(sim.cancellations) && chance(30);
  EACH(origin, sim.is_fed_alone ? sim.graph.input_count : sim.graph.input_count > 0) {
    if (!flow->is_input_closed && sim.last_ids[origin] < sim.id_counts[origin])
      propose(sim.caller_speed, submit, &flow->input_domains[origin]);
    EACH_REQUEST(each, origin) {
      const dfrt_txn* txn = each->txn;
      if (!txn->has_ticket || (each->is_unread && sim.is_stalling)) continue;
      if (txn->is_answered || has_sample(txn) || (txn->delivery == DFRT_STREAMED && !txn->is_waiter))
        propose(reader_speed + 1, take_answer, each);
      if (may_disturb && !txn->is_answered) propose(8, cancel, each);
    }
  }
  const uint32_t origin = may_disturb ? below(MAX_ORIGINS) : 0;
  if (may_disturb && sim.last_ids[origin] > 0 && flow->live_txns > 0)
    propose(16, cancel_stream, &sim.requests[origin][sim.last_ids[origin]]);
  if (sim.is_stalling && sim.favourite != DFRT_ANY_OUTPUT) {
    dfrt_edge* output = &flow->outputs[sim.favourite];
    if (!sim.is_pulling || output->queue.count + flow->unread_failures.count > 0)
      propose(reader_speed, pull_favourite, output);
  } else if (flow->unread_bytes + flow->unread_failures.count > 0) {
    propose(reader_speed, pull_some, NULL);
  }
  propose_gates(may_disturb);
}

void read_the_rest(void) {
  EACH(origin, MAX_INPUTS) {
    EACH_REQUEST(each, origin) {
      EXPECT(each->txn->is_answered);
      while (each->txn->has_ticket) take_answer(each);
    }
  }
  while (pull(DFRT_ANY_OUTPUT)) continue;
  for (dfrt_event* event; (event = dfrt_list_pop(&sim.flow.events)) != NULL;) receive_failure(event->failure);
}
