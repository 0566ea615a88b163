// One thread feeds the files, one prints the logs, and the first takes the results.
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "exec.h"

#define USAGE "usage: dflow-exec BUNDLE [--graph NAME] [-i PATH ...] [-o DIR]\n"
#define WRONG_USAGE 2
#define FOR_EVER (-1.0)

typedef struct job {
  const char* bundle;
  const char* graph_name;
  const char* folder;
  dfex_paths files;
  const dfex_graph* graph;
  dfrt_run* run;
} job;

static bool is_flag(const char* word, const char* brief, const char* full) {
  return strcmp(word, brief) == 0 || strcmp(word, full) == 0;
}

static void parse_arguments(char** words, job* self) {
  bool is_input = false, is_understood = true;
  for (; is_understood && *words != NULL; words++) {
    const bool is_option = **words == '-';
    if (is_option) is_input = is_flag(*words, "-i", "--input");
    if (is_flag(*words, "-h", "--help")) {
      fputs(USAGE "Runs a bundle of C++ and built-in nodes on .npy files, or folders of them.\n", stdout);
      exit(EXIT_SUCCESS);
    } else if (is_option && (words[1] == NULL || *words[1] == '-')) {
      is_understood = false;
    } else if (is_flag(*words, "-o", "--output")) {
      self->folder = *++words;
    } else if (strcmp(*words, "--graph") == 0) {
      self->graph_name = *++words;
    } else if (is_input) {
      if (!is_option && !dfex_add_inputs(&self->files, *words)) exit(EXIT_FAILURE);
    } else {
      is_understood = !is_option && self->bundle == NULL;
      self->bundle = *words;
    }
  }
  if (is_understood && self->bundle != NULL) return;
  fputs(USAGE, stderr);
  exit(WRONG_USAGE);
}

// Each transaction takes one file for each input, and its number is its id.
static void* feed(void* argument) {
  const job* self = argument;
  const size_t width = self->graph->desc.input_count;
  dflow_code code = DFLOW_OK;
  for (size_t first = 0; code == DFLOW_OK && first < self->files.count; first += width) {
    dfrt_list inputs = {0};
    dfrt_await_memory(self->run, 0, FOR_EVER);
    for (size_t index = first; index < first + width; index++) {
      dflow_msg* msg = dfex_read_input(self->files.items[index], dfrt_run_pool(self->run));
      if (msg != NULL) dfrt_list_append(&inputs, msg);
    }
    if (inputs.count < width) {
      dfrt_msg_release_all(&inputs);
      continue;
    }
    const dfrt_request request = {.delivery = DFRT_PULLED,
                                  .timeout = FOR_EVER,
                                  .meta_fields = DFLOW_META_TRANS_ID,
                                  .meta.trans_id = first / width + 1};
    dfrt_txn* ticket;
    if ((code = dfrt_submit(self->run, &request, &inputs, &ticket)) != DFLOW_OK) break;
    dfrt_answer answer;
    dfrt_await_answer(ticket, FOR_EVER, &answer);
    dfrt_failure_release(answer.failure);
    dfrt_release_ticket(ticket);
  }
  if (width > 0) dfrt_run_close_input(self->run);
  return NULL;
}

static const char* source_of(const job* self, uint64_t trans_id) {
  const size_t width = self->graph->desc.input_count;
  return width > 0 && trans_id - 1 < self->files.count / width ? self->files.items[(trans_id - 1) * width]
                                                               : NULL;
}

static void report(const job* self, dfrt_failure* failure) {
  dfex_complain_of_failure(&self->graph->desc, failure,
                           failure->has_trans_id ? source_of(self, failure->trans_id) : NULL);
}

static void* print_events(void* argument) {
  const job* self = argument;
  const dfrt_graph_desc* graph = &self->graph->desc;
  for (dfrt_event event; dfrt_next_event(self->run, FOR_EVER, &event) == DFLOW_OK; free(event.text)) {
    if (event.kind == DFRT_EVENT_LOG && event.level >= DFLOW_LOG_WARNING)
      fprintf(stderr, "[%s] %s\n", event.node != DFRT_NO_NODE ? graph->nodes[event.node].name : "dflow-exec",
              event.text);
    if (event.failure != NULL) report(self, event.failure);
  }
  return NULL;
}

static void write_sample(const job* self, const dflow_msg* sample, uint64_t number, bool is_one_of_several) {
  const char* infix = self->graph->infixes[sample->output];
  char* name = is_one_of_several
                   ? dfex_format("%06" PRIu64 "%s.%" PRIu32, number, infix, sample->meta.data_label)
                   : dfex_format("%06" PRIu64 "%s", number, infix);
  char* stem = self->folder != NULL ? dfex_format("%s/%s", self->folder, name) : NULL;
  printf("%s: ", name);
  dfex_write_result(sample, stem);
  puts("");
  free(stem);
  free(name);
}

static void take_results(const job* self) {
  const bool is_answering = dfrt_read_run_stats(self->run).is_answering;
  dflow_msg* sample;
  dfrt_failure* failure;
  for (uint64_t count = 0; dfrt_pull(self->run, DFRT_ANY_OUTPUT, FOR_EVER, &sample, &failure) == DFLOW_OK;) {
    if (sample == NULL && failure == NULL) return;
    if (sample != NULL) {
      // A UDF may have changed the id, and two results must not share a file.
      const bool is_numbered = is_answering && source_of(self, sample->meta.trans_id) != NULL;
      count++;
      write_sample(self, sample, is_numbered ? sample->meta.trans_id : count,
                   is_numbered && sample->marks & DFRT_MARK_ITEM);
      dfrt_msg_release(sample);
    } else if (failure->was_noticed) {
      dfrt_failure_release(failure);
    } else {
      report(self, failure);
    }
  }
}

static void start_thread(pthread_t* thread, void* (*work)(void*), job* self) {
  if (pthread_create(thread, NULL, work, self) != 0) dfex_need(NULL);
}

static void run_graph(job* self) {
  const dflow_code code = dfrt_run_create(&self->graph->desc, &self->run);
  if (code != DFLOW_OK) {
    dfex_complain(dfrt_code_name(code), "the runtime refused the graph");
    return;
  }
  pthread_t feeder, printer;
  start_thread(&printer, print_events, self);
  if (dfrt_await_start(self->run, FOR_EVER) == DFLOW_OK) {
    start_thread(&feeder, feed, self);
    take_results(self);
    pthread_join(feeder, NULL);
  }
  dfrt_failure* failure = dfrt_run_failure(self->run);
  if (failure != NULL) report(self, failure);
  dfrt_run_stop(self->run);
  dfrt_run_join(self->run, FOR_EVER);
  pthread_join(printer, NULL);
  dfrt_run_destroy(self->run);
}

int main(int count, char** arguments) {
  static job self;
  parse_arguments(arguments + (count > 0), &self);
  self.graph = dfex_load_graph(self.bundle, self.graph_name, arguments);
  const size_t width = self.graph->desc.input_count, given = self.files.count;
  if (width > 0 ? given == 0 || given % width != 0 : given > 0) {
    dfex_complain("misconfig.graph_shape", "%s takes %zu file(s) for each transaction, and -i gives %zu",
                  self.graph->name, width, given);
  } else if (self.folder == NULL ||
             (dfex_spares_inputs(self.folder, &self.files) && dfex_make_folder(self.folder))) {
    run_graph(&self);
  }
  return dfex_exit_status();
}
