// The one thread that loads and unloads libraries, and builds and destroys their objects, for the whole
// process.
//
// Static initialisers and constructors of users' libraries are rarely written to run beside each other, or on
// changing threads.
#pragma once

#include <dflow/udf.h>

#include "base/list.h"

typedef struct dfrt_job {
  dfrt_link link;
  void (*run)(void* argument);
  void* argument;
  const void* owner;
} dfrt_job;

// Jobs run in the order of posting. False, and the job is not taken, if there is no thread to be had.
bool dfrt_loader_post(dfrt_job* job);
// If the loader is in a job of this owner, a new thread takes over the jobs behind it.
void dfrt_loader_abandon(const void* owner);

// The registries, for the loader's jobs alone.

typedef struct dfrt_library dfrt_library;

typedef struct dfrt_load_error {
  dflow_code code;
  char message[1024];
} dfrt_load_error;

// Counted: one library serves any number of nodes.
dfrt_library* dfrt_library_open(const char* path, const dflow_api* api, dfrt_load_error* error);
void dfrt_library_close(dfrt_library* library);
const dflow_factory* dfrt_library_find(const dfrt_library* library, const char* name, dfrt_load_error* error);
