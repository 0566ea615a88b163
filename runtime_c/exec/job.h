// One run of a graph on files.
#pragma once

#include "results.h"

#define DFEX_FOR_EVER (-1.0)

typedef struct dfex_job {
  const char* bundle;
  const char* graph_name;
  bool overwrites, resumes;
  dfex_paths files;    // each transaction takes one for each input of the graph
  size_t count;        // of transactions
  uint64_t* numbers;   // of each transaction, and its id; 0 for one that is skipped
  dfex_folder folder;  // its path is NULL without -o
  const dfex_graph* graph;
  dfrt_run* run;
} dfex_job;

// feeding.c
// Feeds the started run, and prints and writes all that it gives.
void dfex_run_inputs(dfex_job* job);
// Takes the failure, and names the file that it came from.
void dfex_report_job_failure(const dfex_job* job, dfrt_failure* failure);
