// Feeds a run from the files of -i, and prints and writes what it gives.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "job.h"

// This many transactions are enough to keep a pipeline busy.
#define MAX_IN_FLIGHT 256

static char* const* files_of(const dfex_job* job, size_t position) {
  return &job->files.items[position * job->graph->desc.input_count];
}

static const char* source_of(const dfex_job* job, const dfrt_failure* failure) {
  if (!failure->has_trans_id || failure->trans_id == 0) return NULL;
  // A number is its position plus one, unless the inputs have changed since an earlier run.
  for (size_t step = 0; step < job->count; step++) {
    const size_t position = (failure->trans_id - 1 + step) % job->count;
    if (job->numbers[position] == failure->trans_id) return *files_of(job, position);
  }
  return NULL;
}

void dfex_report_job_failure(const dfex_job* job, dfrt_failure* failure) {
  dfex_report_failure(&job->graph->desc, failure, source_of(job, failure));
}

// Gives DFLOW_OK and a ticket, DFLOW_E_CLOSED, or another code for an error that it has reported.
static dflow_code submit(const dfex_job* job, size_t position, dfrt_delivery delivery, dfrt_txn** ticket) {
  const size_t width = job->graph->desc.input_count;
  dfrt_list inputs = {0};
  for (size_t index = 0; index < width; index++) {
    dflow_msg* msg = dfex_read_input(files_of(job, position)[index], dfrt_run_pool(job->run));
    if (msg != NULL) dfrt_list_append(&inputs, msg);
  }
  if (inputs.count < width) {
    dfrt_msg_release_all(&inputs);
    return DFLOW_E_OPTION;
  }
  const dfrt_request request = {.delivery = delivery,
                                .timeout = DFEX_FOR_EVER,
                                .meta_fields = DFLOW_META_TRANS_ID,
                                .meta.trans_id = job->numbers[position]};
  const dflow_code code = dfrt_submit(job->run, &request, &inputs, ticket);
  if (code != DFLOW_OK && code != DFLOW_E_CLOSED)
    dfex_report_error(dfrt_code_name(code), "the run refused transaction %" PRIu64, job->numbers[position]);
  return code;
}

// Prints what the message is, and adds it to the result being written. False after an error.
static bool show_and_draft(dfex_folder* folder, const dflow_msg* msg, const char* stem) {
  const dflow_payload* payload = &msg->payload;
  if (payload->type == DFLOW_MSG_TENSOR_LIST) {
    bool is_written = true;
    fputs("[", stdout);
    for (size_t index = 0; is_written && index < dfrt_msg_item_count(msg); index++) {
      char* item_stem = dfex_format("%s.%zu", stem, index);
      fputs(index > 0 ? ", " : "", stdout);
      is_written = show_and_draft(folder, dfrt_msg_item(msg, index), item_stem);
      free(item_stem);
    }
    fputs("]", stdout);
    return is_written;
  }
  if (payload->type == DFLOW_MSG_TENSOR) {
    printf("%s[", dfrt_dtype_name(payload->dtype));
    for (int32_t axis = 0; axis < payload->rank; axis++)
      printf("%s%" PRId64, axis > 0 ? " " : "", payload->shape[axis]);
    fputs("]", stdout);
  } else {
    printf("%" PRIu64 " bytes", payload->size);
  }
  return folder->path == NULL || payload->data == NULL || dfex_write_draft(folder, stem, payload);
}

// Takes the sample.
static bool write_sample(dfex_job* job, dflow_msg* sample, uint64_t number, bool is_one_of_several) {
  const char* infix = job->graph->infixes[sample->output];
  char* stem = is_one_of_several
                   ? dfex_format("%06" PRIu64 "%s.%" PRIu32, number, infix, sample->meta.data_label)
                   : dfex_format("%06" PRIu64 "%s", number, infix);
  printf("%s: ", stem);
  const bool is_written = show_and_draft(&job->folder, sample, stem);
  puts("");
  free(stem);
  dfrt_msg_release(sample);
  return is_written;
}

// `failure` is NULL for a success. If the index cannot be written, the run stops: no result could be kept.
static void record(dfex_job* job, uint64_t number, const dfex_origin* origin, const dfex_error* failure) {
  if (job->folder.path == NULL || job->folder.index < 0) return;
  if (dfex_commit(&job->folder, number, origin, failure != NULL ? failure->code : NULL,
                  failure != NULL ? failure->message : NULL)) {
    return;
  }
  job->folder.index = -1;
  dfrt_run_stop(job->run);
}

// A graph in which each transaction has a result of its own.

typedef struct pending {
  uint64_t number;
  const char* source;
  dfex_origin origin;
  dfrt_txn* ticket;     // NULL if it could not be submitted
  dfex_error* refusal;  // and then why
} pending;

// Writes the transaction's samples as they come. False if the run stopped first, leaving nothing to record.
static bool await_result(dfex_job* job, const pending* txn, const dfex_error** failure) {
  for (dfrt_answer answer; dfrt_await_answer(txn->ticket, DFEX_FOR_EVER, &answer) == DFLOW_OK;) {
    const bool is_last = answer.results.count == 0;
    for (dflow_msg* sample; (sample = dfrt_list_pop(&answer.results)) != NULL;) {
      if (*failure != NULL) {
        dfrt_msg_release(sample);
      } else if (!write_sample(job, sample, txn->number, sample->marks & DFRT_MARK_ITEM)) {
        *failure = dfex_last_error();
      }
    }
    if (answer.code == DFLOW_OK && !is_last) continue;
    if (answer.code == DFLOW_OK) return true;
    if (answer.code == DFLOW_E_CLOSED || (answer.failure != NULL && answer.failure->is_fatal)) {
      dfrt_failure_release(answer.failure);
      return false;
    }
    if (answer.failure != NULL) {
      dfex_report_failure(&job->graph->desc, answer.failure, txn->source);
    } else {
      dfex_report_error(dfrt_code_name(answer.code), "transaction %" PRIu64 " was given up", txn->number);
    }
    *failure = dfex_last_error();
    return true;
  }
  return false;
}

static void finish(dfex_job* job, pending* txn) {
  const dfex_error* failure = txn->refusal;
  if (job->folder.index >= 0 && (txn->ticket == NULL || await_result(job, txn, &failure)))
    record(job, txn->number, &txn->origin, failure);
  dfex_discard_drafts(&job->folder);
  if (txn->ticket != NULL) dfrt_release_ticket(txn->ticket);
  dfex_origin_free(&txn->origin);
  free(txn->refusal);
}

static void answer_each(dfex_job* job) {
  pending window[MAX_IN_FLIGHT];
  size_t begun = 0, finished = 0;
  for (size_t position = 0; position < job->count; position++) {
    if (job->numbers[position] == 0) continue;
    while (begun > finished &&
           (begun - finished == MAX_IN_FLIGHT || !dfrt_has_use_for_more(job->run, begun - finished))) {
      pending* oldest = &window[finished++ % MAX_IN_FLIGHT];
      // Nothing is submitted until it has finished, so its batch would wait in vain.
      if (oldest->ticket != NULL) dfrt_hurry(oldest->ticket);
      finish(job, oldest);
    }
    pending txn = {.number = job->numbers[position], .source = *files_of(job, position)};
    // Noted before the files are read, so that the next run notices a change during the reading.
    if (job->folder.path != NULL)
      txn.origin = dfex_origin_of(files_of(job, position), job->graph->desc.input_count);
    const dflow_code code = submit(job, position, DFRT_STREAMED, &txn.ticket);
    if (code == DFLOW_E_CLOSED) {
      dfex_origin_free(&txn.origin);
      break;
    }
    if (code != DFLOW_OK) *(txn.refusal = dfex_need(malloc(sizeof *txn.refusal))) = *dfex_last_error();
    window[begun++ % MAX_IN_FLIGHT] = txn;
  }
  dfrt_run_close_input(job->run);
  while (begun > finished) finish(job, &window[finished++ % MAX_IN_FLIGHT]);
}

// A graph with a source, a window or a Queue function. Each sample or failure is a result, numbered as it
// comes.

static pthread_mutex_t numbering = PTHREAD_MUTEX_INITIALIZER;

// Takes the sample. Without one, it records this thread's last error.
static void record_next(dfex_job* job, const char* source, dflow_msg* sample) {
  static uint64_t number;
  dfex_origin origin = {dfex_json_text(source), "", ""};
  pthread_mutex_lock(&numbering);
  number++;
  const bool is_written = sample != NULL && write_sample(job, sample, number, false);
  record(job, number, &origin, is_written ? NULL : dfex_last_error());
  dfex_discard_drafts(&job->folder);
  pthread_mutex_unlock(&numbering);
  free(origin.source);
}

static void* push_each(void* argument) {
  dfex_job* job = argument;
  for (size_t position = 0; position < job->count; position++) {
    // Another thread pulls, so this waits for it as a push with a timeout does, and sets no sample aside.
    dfrt_await_memory(job->run, 0, 0, true, DFEX_FOR_EVER);
    dfrt_txn* ticket;
    const dflow_code code = submit(job, position, DFRT_PULLED, &ticket);
    if (code == DFLOW_E_CLOSED) break;
    if (code != DFLOW_OK) {
      record_next(job, *files_of(job, position), NULL);
      continue;
    }
    dfrt_answer answer;
    dfrt_await_answer(ticket, DFEX_FOR_EVER, &answer);
    dfrt_failure_release(answer.failure);
    dfrt_release_ticket(ticket);
  }
  if (job->count > 0) dfrt_run_close_input(job->run);
  return NULL;
}

static void pull_all(dfex_job* job) {
  pthread_t feeder;
  dfex_start_thread(&feeder, push_each, job);
  dflow_msg* sample;
  dfrt_failure* failure;
  while (dfrt_pull(job->run, DFRT_ANY_OUTPUT, DFEX_FOR_EVER, &sample, &failure) == DFLOW_OK &&
         (sample != NULL || failure != NULL)) {
    const uint64_t id = sample != NULL ? sample->meta.trans_id : failure->trans_id;
    char* source = id - 1 < job->count ? dfex_format("%s", *files_of(job, id - 1))
                                       : dfex_format("transaction %" PRIu64, id);
    if (failure != NULL && failure->was_noticed) {
      // It has been printed as an event.
      dfex_set_last_error(dfrt_code_name(failure->code), failure->message);
      dfrt_failure_release(failure);
    } else if (failure != NULL) {
      dfex_report_job_failure(job, failure);
    }
    record_next(job, source, sample);
    free(source);
  }
  pthread_join(feeder, NULL);
}

void dfex_run_inputs(dfex_job* job) {
  (dfrt_read_run_stats(job->run).is_answering ? answer_each : pull_all)(job);
}
