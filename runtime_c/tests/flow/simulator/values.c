// What calls compute, and a sequential reference that says which calls and results each id should have.
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

dflow_msg* message_of(value content, const dfrt_txn* txn) {
  content.domain = txn != NULL ? txn->domain : NULL;
  content.sequence = txn != NULL ? txn->sequence : 0;
  // A few have another shape, and so cannot be stacked with the rest.
  const int64_t size = (int64_t)(sizeof content + sim.padding + (content.hash % 5 == 0));
  void* own = sim.is_charged ? malloc((size_t)size) : NULL;
  dflow_msg* msg = own != NULL ? dfrt_msg_wrap_tensor(sim.flow.pool, DFLOW_UINT8, 1, &size,
                                                      &(dflow_foreign){own, true, free, own})
                               : dfrt_msg_alloc_tensor(sim.flow.pool, DFLOW_UINT8, 1, &size);
  if (own != NULL) dfrt_buffer_charge(msg->buffer, (uint64_t)size);
  if (msg != NULL) memcpy(own != NULL ? own : dfrt_buffer_bytes(msg->buffer), &content, sizeof content);
  return msg;
}

value value_of(const dflow_msg* msg) {
  if (msg->payload.type == DFLOW_MSG_NONE) return (value){0};
  if (msg->payload.type == DFLOW_MSG_TENSOR) return *(const value*)msg->payload.data;
  value list = {.hash = 1, .id = msg->meta.trans_id};
  EACH(index, dfrt_msg_item_count(msg)) {
    const dflow_msg* item = dfrt_msg_item(msg, index);
    const value content = value_of(item);
    EXPECT(content.hash == 0 || content.id == list.id);
    EXPECT(index == 0 || dfrt_msg_item(msg, index - 1)->meta.data_label <= item->meta.data_label);
    list.hash += mix(content.hash, 0);
  }
  return list;
}

value first_value(uint32_t stream, uint64_t id) {
  return (value){.hash = mix(mix(sim.seed, stream), id), .id = id};
}

value combine(uint32_t call, const value* arguments) {
  value input = {.hash = mix(sim.seed, call)};
  EACH(port, sim.calls[call].input_count) {
    input.hash = mix(input.hash, arguments[port].hash);
    EACH(generator, call) {
      if (input.items[generator] == 0) input.items[generator] = arguments[port].items[generator];
    }
  }
  return input;
}

uint32_t count_steps(uint32_t call, const value* input) {
  return sim.calls[call].is_generator ? (uint32_t)(input->hash % (sim.behaviours[call].most_items + 1)) : 1;
}

uint32_t compute(uint32_t call, const value* input, uint32_t step, uint32_t output, value results[2]) {
  const uint64_t item = mix(input->hash, step), hash = mix(item, output);
  EACH(index, 2) {
    results[index] = *input;
    results[index].hash = mix(hash, index);
    if (sim.calls[call].is_generator) results[index].items[call] = item;
  }
  if (hash % 100 < sim.behaviours[call].skip_percent) return 0;
  return sim.behaviours[call].has_bursts && hash % 3 == 0 ? 2 : 1;
}

// ---- The reference

static struct sequence {
  uint32_t count;
  value values[MAX_ITEMS];
} streams[MAX_STREAMS];

static void predict_call(uint32_t call, const value* arguments, history* expected) {
  const value input = combine(call, arguments);
  expected->calls[call] += input.hash;
  EACH(step, count_steps(call, &input)) {
    EACH(output, sim.calls[call].output_count) {
      struct sequence* stream = &streams[sim.behaviours[call].first_stream + output];
      value results[2];
      const uint32_t count = compute(call, &input, step, output, results);
      EACH(index, count) stream->values[stream->count++] = results[index];
    }
  }
}

// The stream's message that is the item's sibling or ancestor, or that is no item.
static value partner_of(const value* item, uint32_t stream) {
  EACH(index, streams[stream].count) {
    const value* other = &streams[stream].values[index];
    bool fits = true;
    EACH(call, MAX_CALLS) fits &= other->items[call] == 0 || other->items[call] == item->items[call];
    if (fits) return *other;
  }
  return (value){0};
}

static void predict_join(uint32_t index, history* expected) {
  const dfrt_call_desc* call = &sim.calls[index];
  const uint32_t generators = sim.behaviours[index].called.generators;
  const struct sequence* lead = NULL;
  EACH(port, call->input_count) {
    const dfrt_input_desc* input = &call->inputs[port];
    if (generators == 0 ? streams[input->stream].count > 0
                        : sim.shapes[input->stream].generators == generators && !input->is_optional)
      lead = &streams[input->stream];
  }
  EACH(item, lead != NULL ? lead->count : 0) {
    value arguments[MAX_PORTS];
    bool is_complete = true;
    EACH(port, call->input_count) {
      arguments[port] = partner_of(&lead->values[item], call->inputs[port].stream);
      is_complete &= arguments[port].hash != 0 || call->inputs[port].is_optional;
    }
    if (is_complete) predict_call(index, arguments, expected);
  }
}

static void predict_stage(uint32_t index, uint64_t id, history* expected) {
  const dfrt_call_desc* call = &sim.calls[index];
  const uint32_t first = sim.behaviours[index].first_stream;
  struct sequence* output = &streams[first];
  if (call->kind == DFRT_SOURCE || call->kind == DFRT_GATHER) {
    output->values[output->count++] = call->kind == DFRT_SOURCE ? first_value(first, id) : (value){.hash = 1};
  } else if (call->kind == DFRT_PLAIN && call->input_count != 1) {
    call->input_count == 0 ? predict_call(index, NULL, expected) : predict_join(index, expected);
    return;
  }
  EACH(port, call->input_count) {
    const struct sequence* input = &streams[call->inputs[port].stream];
    for (const value* each = input->values; each < input->values + input->count; each++) {
      if (call->kind == DFRT_GATHER) {
        output->values->hash += mix(each->hash, 0);
      } else if (call->kind == DFRT_MERGE || call->kind == DFRT_QUEUE) {
        output->values[output->count++] = *each;
      } else {
        predict_call(index, each, expected);
      }
    }
  }
}

history predict(uint64_t id) {
  history expected = {0};
  EACH(stream, MAX_STREAMS) streams[stream].count = stream < sim.graph.input_count;
  EACH(stream, sim.graph.input_count) streams[stream].values[0] = first_value(stream, id);
  EACH(call, sim.graph.call_count) {
    if (!sim.behaviours[call].called.is_timed) predict_stage(call, id, &expected);
  }
  EACH(output, sim.graph.output_count) {
    const struct sequence* stream = &streams[sim.outputs[output]];
    EACH(index, stream->count) expected.results[output] += stream->values[index].hash;
  }
  return expected;
}
