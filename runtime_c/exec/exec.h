// dflow-exec runs a bundle that needs no Python on .npy files.
#ifndef DFEX_EXEC_H_
#define DFEX_EXEC_H_

#include "exchange.h"
#include "graphs.h"

typedef struct dfex_paths {
  char** items;
  size_t count;
} dfex_paths;

// report.c
// Prints a coded error, which makes the exit status 1.
void dfex_complain(const char* code, const char* format, ...) __attribute__((format(printf, 2, 3)));
void dfex_complain_of_file(const char* verb, const char* path);
// Takes the failure. `source` is the file that it came from, or NULL.
void dfex_complain_of_failure(const dfrt_graph_desc* graph, dfrt_failure* failure, const char* source);
int dfex_exit_status(void);
// Exits if it is NULL.
void* dfex_need(void* allocated);
char* dfex_format(const char* format, ...) __attribute__((format(printf, 1, 2)));

// bundle.c. Exits where it fails. `arguments` are for the bundle's own dflow-exec, if this one does not fit
// it.
const dfex_graph* dfex_load_graph(const char* bundle, const char* name, char** arguments);

// sanitizer.c. Starts the program again with `arguments`, if the library needs AddressSanitizer preloaded.
void dfex_preload_sanitizer(const char* library, char** arguments);

// files.c
// A file, or a folder's .npy files in natural order.
bool dfex_add_inputs(dfex_paths* files, const char* path);
dflow_msg* dfex_read_input(const char* path, dfrt_pool* pool);
// Complains of an input that lies in the folder under the name of a result.
bool dfex_spares_inputs(const char* folder, const dfex_paths* files);
bool dfex_make_folder(const char* path);
// `stem` is a path without its ending; NULL writes nothing. It prints what the message is.
void dfex_write_result(const dflow_msg* msg, const char* stem);

#endif  // DFEX_EXEC_H_
