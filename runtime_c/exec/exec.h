// dflow-exec runs a bundle that needs no Python on .npy files.
#pragma once

#include <pthread.h>
#include <stdlib.h>

#include "graphs.h"
#include "host/runtime.h"
#include "run/exchange.h"

typedef struct dfex_paths {
  char** items;
  size_t count;
} dfex_paths;

typedef struct dfex_error {
  const char* code;
  char message[1024];  // its first line
} dfex_error;

// report.c
// Prints an error with its code, and makes the exit status 1.
void dfex_report_error(const char* code, const char* format, ...) __attribute__((format(printf, 2, 3)));
#define DFEX_DIE(...) (dfex_report_error(__VA_ARGS__), exit(EXIT_FAILURE))
void dfex_report_file_error(const char* verb, const char* path);
// Takes the failure. `source` is the file that it came from, or NULL.
void dfex_report_failure(const dfrt_graph_desc* graph, dfrt_failure* failure, const char* source);
// The calling thread's last error, which goes into the index.
const dfex_error* dfex_last_error(void);
// Records the thread's last error without printing it.
void dfex_set_last_error(const char* code, const char* message);
int dfex_exit_status(void);
// Returns `allocated`, or exits for lack of memory if it is NULL.
void* dfex_need(void* allocated);
void dfex_start_thread(pthread_t* thread, void* (*work)(void*), void* argument);
char* dfex_format(const char* format, ...) __attribute__((format(printf, 1, 2)));

// bundle.c. Exits where it fails. `arguments` are for the bundle's own dflow-exec, if this one does not fit
// it.
const dfex_graph* dfex_load_graph(const char* bundle, const char* name, char** arguments);

// library.c. Exits if the library is cut short. If it needs AddressSanitizer, starts the program again with
// `arguments`.
void dfex_prepare_library(const char* library, char** arguments);

// files.c
// Makes room for one more in an array of `count` items that only this function has allocated.
void* dfex_grow(void* items, size_t count, size_t item_size);
// Takes the path.
void dfex_paths_add(dfex_paths* paths, char* path);
void dfex_paths_clear(dfex_paths* paths);
// Adds a file, or a folder's .npy files in natural order.
bool dfex_add_inputs(dfex_paths* files, const char* path);
dflow_msg* dfex_read_input(const char* path, dfrt_pool* pool);

// signals.c
// From here on, SIGINT, SIGTERM, SIGHUP and SIGPIPE are noted and do not end the program.
void dfex_catch_signals(void);
// Starts a thread that stops the run when one of those signals arrives.
void dfex_stop_on_signal(dfrt_run* run);
// Call it once the nodes are closed. If a signal has arrived, it now has its usual effect.
void dfex_end_watching(void);
