// Each call as an event in Chrome's trace format, which Perfetto reads.
//
// Under the lock, an event is only noted in one of two buffers. The host lends a thread that turns the other
// into text. If that thread falls a whole buffer behind, events are counted as lost: a trace that held the
// run back would show another run than the one that was asked about.
#include "observe/trace.h"

#include "local/open_call.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "run/run.h"

// The kernel's PID_MAX_LIMIT.
#define MAX_THREAD_ID (1u << 22)
#define TEXT_BYTES (256u << 10)
// The most text that one event and its tracks' names take, apart from the node's name.
#define MAX_EVENT_BYTES 1024
#define MAX_TRACKS_PER_THREAD (INT32_MAX / MAX_THREAD_ID)
#define ENDING "\n]\n"

typedef enum kind { CALL, MEMBER, ADMISSION } kind;

typedef struct event {
  int64_t start;
  int64_t elapsed;
  uint64_t flow;  // or 0
  uint64_t trans_id;
  uint32_t process;
  uint32_t thread;
  uint32_t call;
  uint32_t number;  // the size of a batch, or 1 more than the label of an item; else 0
  uint16_t place;
  uint8_t kind;
  bool is_batch;
  bool has_own_thread;
} event;

typedef struct dfrt_trace {
  dfrt_tracer tracer;
  event* filling;
  event* spare;
  uint32_t count;
  uint64_t lost;
  int64_t origin;
  event events[2][DFRT_TRACE_EVENTS];
} dfrt_trace;

static void note(dfrt_trace* trace, const event* noted) {
  if (trace->count == DFRT_TRACE_EVENTS) {
    trace->lost++;
    return;
  }
  trace->filling[trace->count++] = *noted;
  if (trace->count == DFRT_TRACE_EVENTS / 16) dfrt_notify(&trace->tracer.signal);
}

static void note_admission(const dfrt_txn* txn) {
  const dfrt_run* run = dfrt_run_of(txn->flow);
  note((dfrt_trace*)run->flow.tracer, &(event){.start = dfrt_now(),
                                               .flow = txn->trace_id,
                                               .trans_id = txn->meta.trans_id,
                                               .process = run->flow.pid,
                                               .thread = run->flow.pid,
                                               .kind = ADMISSION});
}

static void describe(event* noted, const dfrt_task* task) {
  // In a halted run, its transaction is gone.
  const dfrt_txn* txn = task->stage->flow->is_stopping ? NULL : task->txn;
  noted->flow = txn != NULL ? txn->trace_id : task->stage->last_trace_id;
  noted->trans_id = txn != NULL ? txn->meta.trans_id : task->lead->meta.trans_id;
  noted->number = task->is_for_item ? dfrt_label_at(task->item.position) + 1 : 0;
}

// The calls of an event loop overlap, which the slices of one track must not. So each call that is open at
// the same time as others has a track of its own, whose id is one that no thread has.
static uint32_t track_of(const dfrt_task* task, uint32_t thread) {
  const bool is_open_call = task->replica->desc->has_loop && task->open_call != NULL;
  return thread + (is_open_call ? task->open_call->handle % MAX_TRACKS_PER_THREAD * MAX_THREAD_ID : 0);
}

static void note_call(const dfrt_task* task, const dfrt_span* span) {
  dfrt_run* run = dfrt_run_of(task->stage->flow);
  event noted = {.start = span->start,
                 .elapsed = span->elapsed,
                 .process = span->process,
                 .thread = track_of(task, span->thread),
                 .call = (uint32_t)(task->stage - run->flow.stages),
                 .number = task->member_count,
                 .place = (uint16_t)task->replica->place,
                 .kind = CALL,
                 .is_batch = task->member_count > 0,
                 .has_own_thread = task->replica->own_worker != NULL};
  if (!noted.is_batch) describe(&noted, task);
  note((dfrt_trace*)run->flow.tracer, &noted);
  // An event has one flow, so each member of a batch gets a mark inside it.
  noted.kind = MEMBER;
  noted.elapsed = 0;
  noted.is_batch = false;
  for (const dfrt_task* member = task; task->member_count > 0 && (member = member->next_member) != NULL;) {
    describe(&noted, member);
    note((dfrt_trace*)run->flow.tracer, &noted);
  }
}

bool dfrt_trace_attach(dfrt_run* run) {
  dfrt_trace* trace = calloc(1, sizeof *trace);
  if (trace == NULL) return false;
  trace->tracer = (dfrt_tracer){.admit = note_admission, .call = note_call};
  trace->filling = trace->events[0];
  trace->spare = trace->events[1];
  trace->origin = dfrt_now();
  run->flow.tracer = &trace->tracer;
  return true;
}

typedef struct writer {
  const dfrt_run* run;
  int64_t origin;
  const char* const* names;
  int file;
  off_t offset;  // of the ending
  int error;
  char* text;
  char* end;
  dfrt_map seen;  // the tracks and the processes that have been named
  uint64_t worker_count;
} writer;

static inline void put(writer* out, const char* text) {
  const size_t size = strlen(text);
  memcpy(out->end, text, size);
  out->end += size;
}

// printf() would be most of the cost of tracing.
static void put_number(writer* out, uint64_t number) {
  char digits[40];
  char* first = digits + 20;
  do {
    *--first = (char)('0' + number % 10);
  } while ((number /= 10) > 0);
  memcpy(out->end, first, 20);
  out->end += digits + 20 - first;
}

static inline void put_field(writer* out, const char* before, uint64_t number) {
  put(out, before);
  put_number(out, number);
}

static inline void put_microseconds(writer* out, const char* before, uint64_t ns) {
  put_field(out, before, ns / 1000);
  const unsigned rest = (unsigned)(ns % 1000);
  const char decimals[] = {'.', (char)('0' + rest / 100), (char)('0' + rest / 10 % 10),
                           (char)('0' + rest % 10)};
  memcpy(out->end, decimals, sizeof decimals);
  out->end += sizeof decimals;
}

static void begin_name(writer* out, const event* first, const char* what) {
  put(out, ",\n{\"ph\":\"M\",\"name\":\"");
  put(out, what);
  put_field(out, "\",\"pid\":", first->process);
  put_field(out, ",\"tid\":", first->thread);
  put(out, ",\"args\":{\"name\":\"");
}

static bool is_new(writer* out, uint32_t id, bool is_process) {
  const uint64_t key = (uint64_t)id << 1 | is_process;
  return dfrt_map_find(&out->seen, key) == NULL && dfrt_map_add(&out->seen, key, sizeof(dfrt_entry)) != NULL;
}

static void name_tracks(writer* out, const event* first) {
  if (first->process != out->run->flow.pid && is_new(out, first->process, true)) {
    begin_name(out, first, "process_name");
    put(out, "executor of ");
    put(out, out->names[first->call]);
    put(out, "\"}}");
  }
  begin_name(out, first, "thread_name");
  if (first->kind == ADMISSION) {
    put(out, "admissions");
  } else if (first->has_own_thread) {
    put(out, out->names[first->call]);
  } else {
    put_field(out, "worker ", ++out->worker_count);
  }
  put(out, "\"}}");
}

static void put_event(writer* out, const event* noted) {
  if (is_new(out, noted->thread, false)) name_tracks(out, noted);
  put(out, ",\n{\"ph\":\"X\",\"name\":\"");
  put(out, noted->kind == CALL ? out->names[noted->call] : noted->kind == MEMBER ? "member" : "admitted");
  put_field(out, "\",\"pid\":", noted->process);
  put_field(out, ",\"tid\":", noted->thread);
  put_microseconds(out, ",\"ts\":", (uint64_t)(noted->start - out->origin));
  put_microseconds(out, ",\"dur\":", (uint64_t)noted->elapsed);
  if (noted->flow != 0) {
    put_field(out, ",\"bind_id\":", noted->flow);
    if (noted->kind != ADMISSION) put(out, ",\"flow_in\":true");
    put(out, ",\"flow_out\":true");
  }
  if (noted->is_batch) {
    put_field(out, ",\"args\":{\"batch\":", noted->number);
  } else {
    put_field(out, ",\"args\":{\"trans_id\":", noted->trans_id);
    if (noted->number > 0) put_field(out, ",\"data_label\":", noted->number - 1);
  }
  if (noted->place > 0) put_field(out, ",\"replica\":", noted->place);
  put(out, "}}");
}

static int write_at(int file, const char* text, size_t size, off_t offset) {
  for (ssize_t written; size > 0; size -= (size_t)written, text += written, offset += written) {
    while ((written = pwrite(file, text, size, offset)) < 0 && errno == EINTR) continue;
    if (written < 0) return errno;
  }
  return 0;
}

// Each write overwrites the last one's closing bracket, so that even a killed run leaves valid JSON.
static void flush(writer* out) {
  const size_t size = (size_t)(out->end - out->text);
  put(out, ENDING);
  out->end = out->text;
  if (size == 0 || out->error != 0) return;
  out->error = write_at(out->file, out->text, size + strlen(ENDING), out->offset);
  if (out->error == 0) {
    out->offset += (off_t)size;
  } else if (out->offset > 0 && ftruncate(out->file, out->offset + (off_t)strlen(ENDING)) == 0) {
    write_at(out->file, ENDING, strlen(ENDING), out->offset);
  }
}

static void write_events(dfrt_run* run, dfrt_trace* trace, writer* out) {
  for (bool is_last = false; !is_last && out->error == 0;) {
    dfrt_acquire(&run->flow.lock);
    if (trace->count < DFRT_TRACE_EVENTS / 16 && !run->flow.is_over)
      dfrt_sleep(&trace->tracer.signal, &run->flow.lock, dfrt_now() + DFRT_TRACE_FLUSH_NS);
    is_last = run->flow.is_over;
    event* const events = trace->filling;
    const uint32_t count = trace->count;
    trace->filling = trace->spare;
    trace->spare = events;
    trace->count = 0;
    dfrt_unlock(&run->flow.lock);

    for (uint32_t index = 0; index < count; index++) {
      put_event(out, &events[index]);
      if (out->end > out->text + TEXT_BYTES) flush(out);
    }
    flush(out);
  }
}

dfrt_trace_result dfrt_trace_write(dfrt_run* run, int file, const char* const* names) {
  const uint32_t call_count = run->flow.graph->call_count;
  size_t longest = 0;
  for (uint32_t index = 0; index <= call_count; index++) {
    if (strlen(names[index]) > longest) longest = strlen(names[index]);
  }
  dfrt_trace* trace = (dfrt_trace*)run->flow.tracer;
  writer out = {.run = run, .origin = trace->origin, .names = names, .file = file};
  out.end = out.text = file >= 0 ? malloc(TEXT_BYTES + MAX_EVENT_BYTES + 3 * longest) : NULL;
  if (out.text != NULL) {
    begin_name(&out, &(event){.process = run->flow.pid, .thread = run->flow.pid}, "process_name");
    out.text[0] = '[';
    put(&out, names[call_count]);
    put(&out, "\"}}");
    flush(&out);
    write_events(run, trace, &out);
  } else if (file >= 0) {
    out.error = ENOMEM;
  }
  dfrt_map_clear(&out.seen);
  free(out.text);

  dfrt_acquire(&run->flow.lock);
  const dfrt_trace_result result = {out.error, trace->lost};
  run->flow.tracer = NULL;
  dfrt_unlock(&run->flow.lock);
  free(trace);
  return result;
}
