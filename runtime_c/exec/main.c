// The arguments of dflow-exec, and the life of its run.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "job.h"

#define USAGE "usage: dflow-exec BUNDLE [--graph NAME] [-i PATH ...] [-o DIR [--overwrite | --resume]]\n"
#define WRONG_USAGE 2

static bool is_flag(const char* word, const char* brief, const char* full) {
  return strcmp(word, brief) == 0 || strcmp(word, full) == 0;
}

static void parse_arguments(char** words, dfex_job* self) {
  bool is_input = false, is_understood = true;
  for (; is_understood && *words != NULL; words++) {
    const bool is_option = **words == '-';
    if (is_option) is_input = is_flag(*words, "-i", "--input");
    if (is_flag(*words, "-h", "--help")) {
      fputs(USAGE "Runs a bundle of C++ and built-in nodes on .npy files, or folders of them.\n", stdout);
      exit(EXIT_SUCCESS);
    } else if (strcmp(*words, "--overwrite") == 0) {
      self->overwrites = true;
    } else if (strcmp(*words, "--resume") == 0) {
      self->resumes = true;
    } else if (is_option && (words[1] == NULL || *words[1] == '-')) {
      is_understood = false;
    } else if (is_flag(*words, "-o", "--output")) {
      self->folder.path = *++words;
    } else if (strcmp(*words, "--graph") == 0) {
      self->graph_name = *++words;
    } else if (is_input) {
      if (!is_option && !dfex_add_inputs(&self->files, *words)) exit(EXIT_FAILURE);
    } else {
      is_understood = !is_option && self->bundle == NULL;
      self->bundle = *words;
    }
  }
  const bool flags_fit = self->overwrites + self->resumes <= (self->folder.path != NULL);
  if (is_understood && flags_fit && self->bundle != NULL) return;
  fputs(USAGE, stderr);
  exit(WRONG_USAGE);
}

static void* print_events(void* argument) {
  const dfex_job* self = argument;
  const dfrt_graph_desc* graph = &self->graph->desc;
  for (dfrt_event event; dfrt_next_event(self->run, DFEX_FOR_EVER, &event) == DFLOW_OK; free(event.text)) {
    if (event.kind == DFRT_EVENT_LOG && event.level >= DFLOW_LOG_WARNING)
      fprintf(stderr, "[%s] %s\n", event.node != DFRT_NO_NODE ? graph->nodes[event.node].name : "dflow-exec",
              event.text);
    if (event.kind == DFRT_EVENT_RETRY) {
      fprintf(stderr, "[%s] a batch failed, so its members are tried again alone: %s\n",
              graph->nodes[event.failure->node].name, event.failure->message);
      dfrt_failure_release(event.failure);
    } else if (event.failure != NULL) {
      dfex_report_job_failure(self, event.failure);
    }
  }
  return NULL;
}

// Whether -o may be used as asked. It numbers the transactions anew for --resume, and changes no file.
static bool check_folder(dfex_job* self) {
  dfex_folder* folder = &self->folder;
  char* bundle = dfex_need(realpath(self->bundle, NULL));
  char* graph = dfex_format("dflow-exec %s:%s", basename(bundle), self->graph->name);
  folder->graph = dfex_json_text(graph);
  free(graph);
  free(bundle);
  if (!dfex_open_folder(folder) || !dfex_spares_inputs(folder, &self->files)) return false;
  if (self->resumes)
    return dfex_is_resumable(&self->graph->desc) &&
           dfex_plan_resume(folder, &self->files, self->count, self->numbers);
  if (self->overwrites || !dfex_has_results(folder)) return true;
  dfex_report_error(
      "misconfig.option",
      "%s holds results of an earlier run\n  hint: add --resume to go on with them, or --overwrite "
      "to remove them",
      folder->path);
  return false;
}

// Called once the run has started, so that a graph which cannot start costs no earlier result.
static bool begin_folder(dfex_job* self) {
  // Only its library knows that a proc takes queues.
  if (self->resumes && !dfrt_read_run_stats(self->run).is_answering) {
    dfex_report_error(
        "misconfig.option",
        "cannot resume: the graph has a Queue function, so a result does not belong to one input");
    return false;
  }
  return dfex_begin_results(&self->folder);
}

static void run_graph(dfex_job* self) {
  dfex_catch_signals();
  const dflow_code code = dfrt_run_create(&self->graph->desc, &self->run);
  if (code != DFLOW_OK) {
    dfex_report_error(dfrt_code_name(code), "the runtime refused the graph");
    return;
  }
  dfex_stop_on_signal(self->run);
  pthread_t printer;
  dfex_start_thread(&printer, print_events, self);
  if (dfrt_await_start(self->run, DFEX_FOR_EVER) == DFLOW_OK &&
      (self->folder.path == NULL || begin_folder(self)))
    dfex_run_inputs(self);
  dfrt_failure* failure = dfrt_run_failure(self->run);
  if (failure != NULL) dfex_report_job_failure(self, failure);
  dfrt_run_stop(self->run);
  dfrt_run_join(self->run, DFEX_FOR_EVER);
  pthread_join(printer, NULL);
  dfex_end_watching();
  dfrt_run_destroy(self->run);
}

int main(int count, char** arguments) {
  static dfex_job self;
  parse_arguments(arguments + (count > 0), &self);
  self.graph = dfex_load_graph(self.bundle, self.graph_name, arguments);
  const size_t width = self.graph->desc.input_count, given = self.files.count;
  if (width > 0 ? given == 0 || given % width != 0 : given > 0) {
    dfex_report_error("misconfig.graph_shape", "%s takes %zu file(s) for each transaction, and -i gives %zu",
                      self.graph->name, width, given);
    return EXIT_FAILURE;
  }
  self.count = width > 0 ? given / width : 0;
  self.numbers = dfex_need(calloc(self.count + 1, sizeof *self.numbers));
  for (size_t position = 0; position < self.count; position++) self.numbers[position] = position + 1;
  if (self.folder.path == NULL || check_folder(&self)) run_graph(&self);
  return dfex_exit_status();
}
