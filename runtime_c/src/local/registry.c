// Loaded libraries, and the three tables of their factories: single funcs, multi-funcs, and multi-funcs with
// queues. Entries are keyed by library and name, so two libraries may register the same name.
#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sync.h"
#include "local/loader.h"

enum { KIND_COUNT = DFLOW_MULTI_FUNC_WITH_QUEUES + 1 };

typedef struct entry {
  dfrt_link link;
  const dfrt_library* library;
  const dflow_factory* factory;
} entry;

struct dfrt_library {
  dfrt_link link;
  void* handle;
  size_t users;
  uint32_t entry_count;
  entry entries[];
};

// The lock is needed because an abandoned loader thread may resume beside its successor.
static struct {
  dfrt_lock lock;
  dfrt_list libraries;
  dfrt_list tables[KIND_COUNT];
} registry;

static void forget_parent(void) { registry = (__typeof__(registry)){0}; }
static void install_fork_handler(void) { pthread_atfork(NULL, NULL, forget_parent); }

__attribute__((format(printf, 3, 4))) static void* refuse(dfrt_load_error* error, dflow_code code,
                                                          const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  error->code = code;
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return NULL;
}

static const dflow_library* read_contents(void* handle, const dflow_api* api, dfrt_load_error* error) {
  dflow_library_entry_fn enter;
  // POSIX's way around C's rule against turning a void* into a function pointer.
  *(void**)&enter = dlsym(handle, "dflow_library_entry");
  if (enter == NULL) {
    return refuse(error, DFLOW_E_LOAD, "its library has no REGISTER_FLOW_FUNC or FLOW_FUNC_REGISTRAR");
  }
  const dflow_library* contents = enter(api);
  if (contents == NULL) return refuse(error, DFLOW_E_LOAD, "its library could not list its UDFs");
  if (contents->abi_version < 1 || contents->abi_version > DFLOW_ABI_VERSION) {
    return refuse(error, DFLOW_E_VERSION, "its library has ABI version %u, and this runtime knows 1 to %d",
                  contents->abi_version, DFLOW_ABI_VERSION);
  }
  for (uint32_t index = 0; index < contents->factory_count; index++) {
    const dflow_factory* factory = contents->factories[index];
    if ((unsigned)factory->kind >= KIND_COUNT) {
      return refuse(error, DFLOW_E_VERSION, "its library registers %s as an unknown kind", factory->name);
    }
    for (uint32_t earlier = 0; earlier < index; earlier++) {
      if (strcmp(contents->factories[earlier]->name, factory->name) == 0) {
        return refuse(error, DFLOW_E_LOAD, "its library registers %s twice", factory->name);
      }
    }
  }
  return contents;
}

static dfrt_library* add_library(void* handle, const dflow_library* contents) {
  DFRT_EACH(dfrt_library, known, &registry.libraries) {
    if (known->handle == handle) return known;
  }
  dfrt_library* library = calloc(1, sizeof *library + contents->factory_count * sizeof(entry));
  if (library == NULL) return NULL;
  library->handle = handle;
  library->entry_count = contents->factory_count;
  dfrt_list_append(&registry.libraries, library);
  for (uint32_t index = 0; index < library->entry_count; index++) {
    entry* added = &library->entries[index];
    *added = (entry){.library = library, .factory = contents->factories[index]};
    dfrt_list_append(&registry.tables[added->factory->kind], added);
  }
  return library;
}

dfrt_library* dfrt_library_open(const char* path, const dflow_api* api, dfrt_load_error* error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_fork_handler);

  // A library that was linked with -ffast-math turns on flush-to-zero as it loads. Every thread that this one
  // starts would inherit that, and compute other results.
  fenv_t mode;
  fegetenv(&mode);
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  fesetenv(&mode);
  if (handle == NULL) return refuse(error, DFLOW_E_LOAD, "%s", dlerror());
  const dflow_library* contents = read_contents(handle, api, error);
  dfrt_library* library = NULL;
  if (contents != NULL) {
    dfrt_acquire(&registry.lock);
    library = add_library(handle, contents);
    if (library != NULL) library->users++;
    dfrt_unlock(&registry.lock);
    if (library == NULL) refuse(error, DFLOW_E_MEMORY, "there is no memory to register its library");
  }
  if (library == NULL) dlclose(handle);
  return library;
}

void dfrt_library_close(dfrt_library* library) {
  void* handle = library->handle;
  dfrt_acquire(&registry.lock);
  if (--library->users == 0) {
    for (uint32_t index = 0; index < library->entry_count; index++) {
      entry* removed = &library->entries[index];
      dfrt_list_remove(&registry.tables[removed->factory->kind], removed);
    }
    dfrt_list_remove(&registry.libraries, library);
    free(library);
  }
  dfrt_unlock(&registry.lock);
  dlclose(handle);
}

const dflow_factory* dfrt_library_find(const dfrt_library* library, const char* name,
                                       dfrt_load_error* error) {
  const dflow_factory* found = NULL;
  dfrt_acquire(&registry.lock);
  for (int kind = 0; kind < KIND_COUNT; kind++) {
    DFRT_EACH(entry, candidate, &registry.tables[kind]) {
      if (candidate->library == library && strcmp(candidate->factory->name, name) == 0) {
        found = candidate->factory;
      }
    }
  }
  dfrt_unlock(&registry.lock);
  if (found != NULL) return found;

  refuse(error, DFLOW_E_LOAD, "its library does not register %s; it has%s", name,
         library->entry_count == 0 ? " nothing" : "");
  for (uint32_t index = 0; index < library->entry_count; index++) {
    const size_t used = strlen(error->message);
    snprintf(error->message + used, sizeof error->message - used, "%s %s", index > 0 ? "," : "",
             library->entries[index].factory->name);
  }
  return NULL;
}
