// Takes tasks and gives them back, as src/local does. A replica looks for work only when that layer would
// have scheduled it, so a lost wake-up leaves it idle here too.
#include "simulator.h"

void make_replicas(void) {
  DFRT_EACH_STAGE(stage, &sim.flow) {
    EACH(place, stage->node->library != NULL ? stage->replica_count : 0) {
      replica* owner = &sim.replicas[stage->desc->node][place];
      processor* self = owner->processors[owner->processor_count++] = &sim.processors[index_of(stage)][place];
      *self = (processor){.stage = stage, .replica = owner};
      owner->place = place;
      owner->speed = 1u << below(8);
    }
  }
}

// ---- Dispatch

// An event loop goes by its news, so a generator whose news is lost stays paused here too.
static bool may_resume(const processor* self) {
  if (self->subscription.task == NULL || dfrt_stage_is_contended(self->stage))
    return dfrt_task_may_resume(self->task);
  dfrt_news_take_setback(self->subscription.news);
  return dfrt_news_first_with_room(self->subscription.news) != NULL;
}

bool has_work(const processor* self) {
  if (self->stage == NULL || self->replica->calling != NULL || sim.flow.is_stopping) return false;
  if (dfrt_is_origin(self->stage)) return origin_has_work(self);
  return self->task != NULL ? may_resume(self) : dfrt_stage_has_work(self->stage, self->replica->place);
}

static void schedule(replica* self) {
  EACH(index, self->processor_count)
  self->is_scheduled = self->is_scheduled || has_work(self->processors[index]);
}

static void schedule_one_replica(const dfrt_stage* stage) {
  for (uint32_t turn = 1; turn <= stage->replica_count; turn++) {
    const processor* each =
        &sim.processors[index_of(stage)][(stage->last_replica + turn) % stage->replica_count];
    if (!has_work(each) || (stage->replica_count > 1 && each->task != NULL)) continue;
    each->replica->is_scheduled = true;
    return;
  }
}

void advance(void) {
  dfrt_drain(&sim.flow);
  for (const dfrt_stage* stage; (stage = dfrt_next_woken(&sim.flow)) != NULL; schedule_one_replica(stage)) {
    EACH(place, stage->replica_count) {
      const processor* each = &sim.processors[index_of(stage)][place];
      if (stage->replica_count == 1 || each->task != NULL || stage->pinned[place].count > 0)
        schedule(each->replica);
    }
  }
}

// ---- Calls

dfrt_failure* make_failure(const dfrt_stage* stage, uint64_t id) {
  dfrt_failure* failure = dfrt_failure_create(DFLOW_E_UDF_FAILED, stage->desc->node, "simulated", NULL);
  failure->trans_id = id;
  sim.histories[id].is_disturbed = true;
  if (sim.untold_count < sizeof sim.untold / sizeof *sim.untold) sim.untold[sim.untold_count++] = failure;
  return failure;
}

static value input_of(const processor* self, const dfrt_task* task, bool is_checked) {
  value arguments[MAX_PORTS] = {0};
  EACH(port, task->argument_count) arguments[port] = value_of(task->arguments[port]);
  if (is_checked) check_call(self, task, arguments);
  value input = combine(index_of(self->stage), arguments);
  input.id = task->lead->meta.trans_id;
  return input;
}

static void begin_call(processor* self) {
  replica* owner = self->replica;
  owner->calling = self;
  owner->is_hung = sim.is_stalling && chance(sim.hangs);
  self->stage->last_replica = owner->place;
  const bool is_batch = self->task->member_count > 0;
  for (const dfrt_task* member = is_batch ? self->task->next_member : self->task; member != NULL;
       member = is_batch ? member->next_member : NULL) {
    TRACE("call %u on %u: begins #%d%s\n", index_of(self->stage), owner->place, (int)member->txn->sequence,
          owner->is_hung ? ", and hangs" : "");
    if (!member->has_yielded) input_of(self, member, true);
    if (!member->has_yielded && member->session != NULL) call_object(self, member);
  }
  EACH(index, self->stage->replica_count > 1 ? owner->processor_count : 0)
  schedule_one_replica(owner->processors[index]->stage);
}

// Gives up what is unwanted, and returns whether anything is left to call.
static bool accept(dfrt_task* task) {
  if (task->member_count == 0) {
    if (!dfrt_task_is_unwanted(task)) return true;
    dfrt_task_give_up(task);
    return false;
  }
  dfrt_task** link = &task->next_member;
  for (dfrt_task *member = *link, *next; member != NULL; member = *link = next) {
    next = member->next_member;
    accept(member) ? (void)(link = &member->next_member) : (void)task->member_count--;
  }
  if (task->member_count > 0) return true;
  dfrt_task_free(task);
  return false;
}

static void end_step(replica* self) {
  advance();
  self->calling = NULL;
  schedule(self);
}

static void step(void* subject) {
  replica* owner = subject;
  owner->is_scheduled = false;
  processor* self = NULL;
  const uint32_t first = below(owner->processor_count);
  EACH(turn, owner->processor_count) {
    processor* each = owner->processors[(first + turn) % owner->processor_count];
    if (has_work(each)) self = each;
  }
  if (self == NULL) return;
  owner->calling = self;
  dfrt_unsubscribe(&self->subscription);
  if (dfrt_is_origin(self->stage)) {
    step_origin(self);
  } else {
    if (self->task == NULL) self->step = 0;
    if (self->task == NULL && self->stage->is_simple && chance(80))
      self->task = dfrt_take_handed_over(self->stage);
    if (self->task == NULL) self->task = dfrt_stage_take(self->stage, owner->place);
    if (self->task != NULL && !accept(self->task)) self->task = NULL;
  }
  if (self->task == NULL) {
    end_step(owner);
    return;
  }
  advance();
  begin_call(self);
}

// False if the call fails.
static bool stage_outputs(processor* self, dfrt_task* task, const value* input) {
  if (self->stage->kind == DFRT_WINDOW ? !call_window(self, task) : chance(sim.failures))
    return self->stage->kind == DFRT_WINDOW;
  EACH(output, self->step < count_steps(index_of(self->stage), input) ? self->stage->desc->output_count : 0) {
    value results[2];
    const uint32_t count = compute(index_of(self->stage), input, self->step, output, results);
    EACH(index, count) {
      dflow_msg* msg = message_of(results[index], task->txn);
      // A window does not end its flush for a lack of memory.
      if (msg == NULL && self->stage->kind == DFRT_WINDOW)
        msg = dfrt_msg_create(sim.flow.pool, DFLOW_MSG_NONE);
      if (msg == NULL) return false;
      dfrt_list_append(&task->staged[output], msg);
    }
  }
  return true;
}

static bool may_call_inline(const dfrt_stage* stage) { return stage != NULL && stage->is_simple; }

static bool pass_on(processor* self) {
  const dfrt_stage* stage = self->stage;
  const dfrt_edge* edge =
      may_call_inline(stage) && stage->desc->output_count == 1 ? stage->outputs->edges : NULL;
  if (edge == NULL || edge->next_edge != NULL || !may_call_inline(edge->reader)) return false;
  processor* reader = sim.processors[index_of(edge->reader)];
  if (reader->replica->calling != NULL || reader->replica->is_scheduled || self->task->staged->count != 1 ||
      chance(20) || !dfrt_task_pass_on(self->task))
    return false;
  reader->task = self->task;
  self->task = NULL;
  self->replica->calling = NULL;
  begin_call(reader);
  if (stage->is_dirty) end_step(self->replica);
  return true;
}

static bool pass_out(const processor* self, dfrt_task* task) {
  const dfrt_stage* stage = self->stage;
  return stage->is_simple && (stage->desc->output_count == 0 || task->staged->count == 1) && !chance(20) &&
         dfrt_task_pass_out(task);
}

static void end_call(void* subject) {
  processor* self = subject;
  dfrt_task* task = self->task;
  const uint32_t call = index_of(self->stage);
  const bool is_batch = task->member_count > 0;
  // A batch has failed, and its members are tried alone; or an executor has died before its call.
  const bool is_retried = !task->has_yielded && self->stage->kind == DFRT_PLAIN && chance(sim.failures) &&
                          !(task->is_closer && task->is_overdue);
  for (dfrt_task *member = is_batch ? task->next_member : task, *next; member != NULL; member = next) {
    next = is_batch ? member->next_member : NULL;
    TRACE("call %u on %u: %s #%d\n", call, self->replica->place, is_retried ? "puts back" : "returns",
          (int)member->txn->sequence);
    if (is_retried) {
      member->is_alone = is_batch;
      if (member->session != NULL) undo_object_call(self, member);
      dfrt_task_put_back(member, self->replica->place);
      continue;
    }
    if (member->is_closer) {
      dfrt_task_complete(member, NULL);
      continue;
    }
    const value input = input_of(self, member, false);
    if (!member->has_yielded && member->argument_count == self->stage->desc->input_count)
      sim.histories[input.id].calls[call] += input.hash;
    if (!stage_outputs(self, member, &input)) {
      TRACE("  and fails\n");
      dfrt_task_discard_staged(member);
      dfrt_task_complete(member, make_failure(self->stage, input.id));
    } else if (self->stage->desc->is_generator && self->step++ < count_steps(call, &input)) {
      member->has_yielded = true;
      if (!sim.flow.is_halted) dfrt_task_yield(member);
      if (self->stage->node->has_loop) {
        dfrt_subscribe(&self->subscription, &self->news, member);
        dfrt_subscription_set_paused(&self->subscription, true);
      }
      end_step(self->replica);
      return;
    } else if (!is_batch && pass_on(self)) {
      return;
    } else if (!pass_out(self, member)) {
      dfrt_task_complete(member, NULL);
    }
  }
  if (is_batch) dfrt_task_free(task);
  self->task = NULL;
  end_step(self->replica);
}

void propose_replicas(void) {
  EACH(node, sim.graph.node_count) {
    EACH(place, sim.nodes[node].replicas) {
      replica* each = &sim.replicas[node][place];
      if (each->calling != NULL && !(each->is_hung && sim.is_stalling))
        propose(each->speed, end_call, each->calling);
      if (each->calling != NULL) propose_cancellations(each->calling);
      if (each->calling == NULL && each->is_scheduled) propose(32, step, each);
    }
  }
}

void retire_replicas(void) {
  EACH(call, sim.graph.call_count) {
    EACH(place, MAX_REPLICAS) {
      processor* each = &sim.processors[call][place];
      if (each->task != NULL && each->replica->calling == each && chance(50)) end_call(each);
      dfrt_unsubscribe(&each->subscription);
      if (each->task != NULL) dfrt_task_free_with_members(each->task);
    }
  }
}
