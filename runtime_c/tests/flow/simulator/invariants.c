// What must hold at each call, after each drain, whenever nothing is left to do, and at the end.
#include "simulator.h"

// ---- Joins and order

static void check_turn(uint64_t last[STREAM_IDS], int64_t stream_id, uint64_t sequence) {
  uint64_t* own = &last[sim.graph.order == DFRT_ORDER_STREAM ? stream_id : 0];
  EXPECT(sim.graph.order == DFRT_ORDER_NONE || sequence >= *own);
  *own = sequence;
}

static const dfrt_activation* activation_at(const dfrt_stage* stage, const dfrt_txn* txn) {
  return txn->slots[stage->slot];
}

static void check_concurrency(const dfrt_stage* called) {
  uint32_t inside = 0;
  DFRT_EACH(dfrt_txn, txn, &called->domain->open) {
    bool has_begun = false, has_left = true;
    DFRT_EACH_STAGE(stage, &sim.flow) {
      if (stage->object != called->object) continue;
      const dfrt_activation* activation = activation_at(stage, txn);
      has_begun |= activation == &dfrt_passed || (activation != NULL && activation->has_begun);
      has_left &= activation == &dfrt_passed;
    }
    inside += has_begun && !has_left && !txn->is_cancelled;
  }
  EXPECT(inside <= dfrt_larger(called->node->concurrency, 1) * called->replica_count);
}

void check_call(const processor* self, const dfrt_task* task, const value* arguments) {
  const dfrt_stage* stage = self->stage;
  const dfrt_txn* txn = task->txn;
  const value all = combine(index_of(stage), arguments);
  EACH(port, task->argument_count) {
    const value* each = &arguments[port];
    if (each->hash == 0) continue;
    EXPECT(each->id == txn->meta.trans_id);
    EXPECT(each->domain != txn->domain || each->sequence == txn->sequence);
    EACH(call, sim.behaviours[index_of(stage)].called.is_loose ? 0 : MAX_CALLS)
    EXPECT(each->items[call] == 0 || each->items[call] == all.items[call]);
  }
  if (task->activation == NULL) return;
  // Tasks of other shapes may pass each other on their way into batches.
  if (!dfrt_is_batched(stage))
    check_turn(sim.last_called[index_of(stage)][self->replica->place], (int64_t)txn->partition->entry.key,
               txn->sequence);
  if (stage->object != NULL) check_concurrency(stage);
}

void check_sample(const dflow_msg* sample) {
  // A join of two streams gives a transaction of one of them.
  if (sim.graph.order == DFRT_ORDER_RUN || sim.stream_id_count > 0)
    check_turn(sim.last_pulled[sample->output], sample->meta.stream_id, sample->sequence);
}

void check_pulled_failure(const dfrt_failure* failure) {
  if (!sim.flow.is_answering || sim.graph.order == DFRT_ORDER_NONE || failure->code != DFLOW_E_UDF_FAILED)
    return;
  const request* failed = &sim.requests[0][failure->trans_id];
  EACH(output, sim.graph.output_count)
  EXPECT(sim.last_pulled[output][sim.graph.order == DFRT_ORDER_STREAM ? failed->stream_id : 0] <=
         failed->txn->sequence);
}

static bool is_behind(const request* later, const request* earlier) {
  return sim.graph.order == DFRT_ORDER_RUN || later == earlier ||
         (sim.graph.order == DFRT_ORDER_STREAM && later->stream_id == earlier->stream_id);
}

void check_answer(const dfrt_txn* txn) {
  if (txn->delivery == DFRT_PULLED || txn->is_cancelled) return;
  EXPECT((txn->code == DFLOW_OK) == (txn->outcome == DFRT_FINISHED));
  EACH_REQUEST(each, 0) {
    if (each->txn->phase == DFRT_TXN_OPEN && !each->txn->is_cancelled && each->txn->sequence < txn->sequence)
      EXPECT(!is_behind(&sim.requests[0][txn->meta.trans_id], each));
  }
}

// ---- Bounds

// A sender waits only once it has sent more than fits, and then still publishes the tasks that it has cut.
static size_t overshoot_of(const dfrt_edge* edge) {
  const dfrt_stage* sender = edge->stream->sender;
  if (sender == NULL) return 1;
  const size_t each = sender->desc->is_generator   ? sender->desc->queue_depth
                      : sender->kind == DFRT_MERGE ? sender->input_count
                                                   : 2;
  const bool may_overrun = sender->desc->is_generator && sim.graph.order != DFRT_ORDER_RUN;
  return 1 + sender->max_tasks * (may_overrun ? DFRT_MAX_OVERRUN : each);
}

// Returns the bytes that it keeps beyond its bound, for transactions that have not failed.
static uint64_t check_edge(const dfrt_edge* edge) {
  size_t queued = 0, kept = 0, loads[STREAM_IDS] = {0}, unbuffered[STREAM_IDS] = {0};
  DFRT_EACH(dfrt_txn, txn, &edge->stream->domain->open) {
    const dfrt_activation* activation = activation_at(edge->reader, txn);
    if (activation == NULL || activation == &dfrt_passed) continue;
    const uint64_t key = sim.graph.order == DFRT_ORDER_STREAM ? txn->partition->entry.key : 0;
    if (sim.graph.order == DFRT_ORDER_NONE) loads[key] = unbuffered[key] = 0;
    DFRT_EACH(dflow_msg, msg, &activation->ports[edge->index].queue) {
      EXPECT(msg->txn == txn);
      queued++;
      loads[key]++;
      if ((msg->marks & DFRT_MARK_EMPTY) || txn->is_cancelled || activation->has_failed) continue;
      unbuffered[key] += !msg->is_buffered;
      kept += msg->is_buffered ? msg->payload.size : 0;
    }
    EXPECT(loads[key] <= txn->gauges[edge->number].load);
    // A cross-domain join lets a whole transaction in at once, and a burst may come with what a join lacked.
    if (edge->reader->cross_join == NULL &&
        !(edge->stream->sender != NULL && sim.behaviours[index_of(edge->stream->sender)].has_bursts))
      EXPECT(unbuffered[key] <= edge->capacity + overshoot_of(edge));
  }
  EXPECT(queued == edge->queued);
  return kept;
}

void check_bounds(void) {
  const dfrt_flow* flow = &sim.flow;
  uint64_t open = 0, kept = 0, live = flow->held_txns.count;
  EACH_DOMAIN(domain) {
    live += domain->open.count + domain->waiting.count;
    DFRT_EACH(dfrt_txn, txn, &domain->open) open += txn->is_counted;
    size_t calls = 0;
    DFRT_EACH(dfrt_txn, txn, &domain->waiting)
    calls += !txn->is_patient && txn->has_ticket && !txn->is_answered;
    EXPECT(!sim.graph.limits_waiting || calls <= sim.graph.max_waiting);
  }
  EXPECT(live == flow->live_txns);

  EXPECT(open <= flow->in_flight &&
         (sim.graph.max_in_flight == 0 || flow->in_flight <= sim.graph.max_in_flight));
  DFRT_EACH_STAGE(stage, flow) {
    EXPECT(stage->running.count <= stage->replica_count);
    EACH(port, dfrt_is_origin(stage) ? 0 : stage->input_count) {
      if (stage->inputs[port].edge.queued > 0) kept += check_edge(&stage->inputs[port].edge);
    }
  }
  EXPECT(kept <= flow->buffered_bytes && kept <= sim.graph.memory_limit);
}

// ---- Progress

// As the run's watchdog does. Returns a number that rises with any progress.
static uint64_t check_replicas(void) {
  uint64_t progress = sim.flow.last_sequence - sim.flow.live_txns;
  DFRT_EACH_STAGE(stage, &sim.flow) {
    bool is_served = false, is_wanted = false;
    EACH(place, stage->replica_count) {
      const processor* each = &sim.processors[index_of(stage)][place];
      const bool is_paused = each->subscription.task != NULL && each->replica->calling == NULL;
      if (is_paused && !sim.flow.is_stopping) EXPECT(has_work(each) == dfrt_task_may_resume(each->task));
      if (!has_work(each)) continue;
      is_wanted = true;
      is_served |= each->replica->is_scheduled;
    }
    if (is_wanted && !is_served) TRACE("call %u has work\n", index_of(stage));
    EXPECT(is_served || !is_wanted);
    progress += stage->last_serial + stage->ready.count;
    EACH(port, stage->input_count) progress += stage->inputs[port].edge.arrivals;
  }
  return progress;
}

void check_wake_ups(bool marks_everything) {
  // Of two timers with one deadline, the first has made the other's work possible already.
  if (sim.flow.timers.earliest != NULL && sim.flow.timers.earliest->deadline <= sim.flow.timers.clock) return;
  const uint64_t progress = check_replicas();
  if (!marks_everything) return;
  TRACE("audit\n");
  dfrt_mark_everything(&sim.flow);
  advance();
  EXPECT(check_replicas() <= progress);
}

// Whether something that all streams share, and that a stalled one may fairly keep, could be holding them up.
static bool shares_more_than_replicas(void) {
  bool shares = sim.graph.max_in_flight > 0 || sim.gated != NULL || sim.reader_speed == 0;
  DFRT_EACH_STAGE(stage, &sim.flow) {
    shares |= stage->object != NULL || stage->kind == DFRT_QUEUE || stage->node->batch_timeout < 0 ||
              (stage->cross_join != NULL && stage->kind != DFRT_MERGE);
    EACH(place, stage->replica_count) {
      const processor* each = &sim.processors[index_of(stage)][place];
      // It occupies a replica, and there is work for that very one.
      const bool is_occupied = each->task != NULL || (each->stage != NULL && each->replica->calling != NULL);
      shares |= is_occupied && (sim.graph.overflow != DFRT_BLOCK || stage->pinned[place].count > 0 ||
                                stage->ready.count + stage->waiting.count > 0);
    }
  }
  return shares;
}

static bool is_stalled(const dfrt_txn* txn) {
  bool is_behind_one = false;
  const bool is_by_stream = sim.graph.order == DFRT_ORDER_STREAM;
  EACH(call, sim.graph.call_count) {
    EACH(place, MAX_REPLICAS) {
      const dfrt_task* task = sim.processors[call][place].task;
      const bool is_batch = task != NULL && task->member_count > 0;
      if (task == NULL || sim.processors[call][place].replica->calling == NULL) continue;
      for (task = is_batch ? task->next_member : task; task != NULL;
           task = is_batch ? task->next_member : NULL)
        is_behind_one |= is_by_stream ? task->txn->meta.stream_id == txn->meta.stream_id
                                      : task->txn->meta.trans_id == txn->meta.trans_id;
    }
  }
  EACH_REQUEST(each, 0)
  is_behind_one |=
      each->is_unread && (is_by_stream ? each->stream_id == txn->meta.stream_id : each->txn == txn);
  return is_behind_one;
}

void check_stalled(void) {
  bool has_hung = sim.gated != NULL;
  DFRT_EACH_STAGE(stage, &sim.flow)
  has_hung |= stage->running.count > 0 && (sim.hangs > 0 || sim.graph.order != DFRT_ORDER_RUN);
  DFRT_EACH_STAGE(stage, &sim.flow) has_hung |= stage->node->batch_timeout < 0;
  // Unread results never hold up a caller that waits.
  EACH_REQUEST(each, 0) {
    if (!has_hung && sim.flow.is_answering && sim.padding == 0 && sim.hangs == 0)
      EXPECT(each->txn->is_answered && (!sim.is_pulling || each->txn->phase == DFRT_TXN_FINISHED));
  }
  if (sim.graph.order == DFRT_ORDER_RUN || shares_more_than_replicas()) return;
  EACH_DOMAIN(domain) {
    DFRT_EACH(dfrt_txn, txn, &domain->open) EXPECT(is_stalled(txn));
    DFRT_EACH(dfrt_txn, txn, &domain->waiting) EXPECT(is_stalled(txn));
  }
}

void check_flags(const dfrt_stage* stage, int64_t stream_id, uint64_t next_id) {
  const window* held = &sim.processors[index_of(stage)]->windows[stream_id];
  EACH(origin, held->count > 0 && stage->window_level == 0 ? MAX_ORIGINS : 0) {
    EACH_REQUEST(each, origin) {
      const dfrt_txn* txn = each->txn;
      if (txn->domain == stage->domain && txn->is_accepted && each->stream_id == stream_id &&
          txn->meta.flags != 0)
        EXPECT(txn->meta.trans_id < held->first_id || txn->meta.trans_id >= next_id);
    }
  }
}

void check_idle(void) {
  bool may_wait_for_input = false;
  DFRT_EACH_STAGE(stage, &sim.flow) {
    may_wait_for_input |= stage->node->batch_timeout < 0 || stage->kind == DFRT_QUEUE ||
                          (stage->cross_join != NULL && stage->kind != DFRT_MERGE);
  }
  if (sim.flow.is_input_closed) EXPECT(sim.flow.has_ended);
  if (may_wait_for_input && !sim.flow.is_input_closed) return;
  EXPECT(sim.gated == NULL);
  EACH_DOMAIN(domain) EXPECT(domain->open.count + domain->waiting.count == 0);
  check_objects();
  DFRT_EACH_STAGE(stage, &sim.flow) {
    EACH(stream_id, STREAM_IDS) {
      const window* held = &sim.processors[index_of(stage)]->windows[stream_id];
      if (held->count == 0) continue;
      EXPECT(!sim.flow.is_input_closed && sim.behaviours[index_of(stage)].window_time == 0);
      check_flags(stage, stream_id, MAX_IDS);
    }
  }
}

// ---- The end

static void check_results(uint32_t id) {
  const history* actual = &sim.histories[id];
  bool may_fail = sim.padding > 0, may_drop = false, is_complete = !actual->is_disturbed;
  DFRT_EACH_STAGE(stage, &sim.flow) {
    may_fail |= stage->node->align_max_cache > 0;
    may_drop |= stage->cross_join != NULL && stage->kind != DFRT_MERGE &&
                sim.behaviours[index_of(stage)].called.is_timed;
  }
  EACH_DOMAIN(domain) {
    if (!domain->is_counted || domain->stream_count == 0) continue;
    const uint32_t origin = domain->origin != NULL ? MAX_INPUTS + index_of(domain->origin)
                                                   : (uint32_t)(domain - sim.flow.input_domains);
    is_complete &= sim.requests[origin][id].txn != NULL && !sim.requests[origin][id].txn->is_cancelled;
  }
  EACH(origin, MAX_ORIGINS) {
    const dfrt_txn* txn = sim.requests[origin][id].txn;
    if (!is_complete || txn == NULL || txn->outcome == DFRT_FINISHED) continue;
    EXPECT(may_fail || may_drop);
    is_complete = false;
  }
  // A failure below a queue proc reaches no request.
  if (!is_complete || (may_fail && !sim.flow.is_answering)) return;
  const history expected = predict(id);
  EACH(call, sim.graph.call_count)
  EXPECT(sim.behaviours[call].called.is_timed || actual->calls[call] == expected.calls[call]);
  EACH(output, sim.graph.output_count)
  EXPECT(sim.shapes[sim.outputs[output]].is_timed || actual->results[output] == expected.results[output]);
}

void check_end(bool has_ended) {
  const dfrt_flow* flow = &sim.flow;
  const dfrt_counts* stats = &flow->stats;
  EXPECT(flow->failure == NULL || (flow->failure->code == DFLOW_E_MEMORY && sim.padding > 0));
  EACH(id, has_ended ? MAX_IDS : 0) check_results(id);
  uint64_t made = 0, accepted = 0, finished = 0;
  EACH(origin, MAX_ORIGINS) {
    EACH_REQUEST(each, origin) {
      EXPECT(each->txn->phase == DFRT_TXN_FINISHED && each->txn->pins == 1);
      made += !each->txn->is_blank;
      accepted += !each->txn->is_blank && each->txn->is_accepted;
      finished += !each->txn->is_blank && each->txn->outcome == DFRT_FINISHED;
      dfrt_txn_unpin(each->txn);
    }
  }
  EXPECT(accepted <= stats->pushed && stats->pushed <= made);
  EXPECT(stats->finished == finished && stats->pushed == finished + stats->failed + stats->dropped);
  EXPECT(sim.untold_count == 0);
  EXPECT(flow->live_txns + flow->cancelled_txns + flow->streamed_txns + flow->abandoned_tasks +
             flow->in_flight ==
         0);
  EXPECT(flow->waiters + flow->pushers + flow->unread_bytes + flow->buffered_bytes == 0);
  const dfrt_pool_stats pool = dfrt_pool_read_stats(flow->pool);
  EXPECT(pool.live_messages + pool.live_buffers + pool.used_bytes == 0);
}
