#include "memory/failure.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/tuning.h"

dfrt_failure* dfrt_failure_create(dflow_code code, uint32_t node, const char* message, dfrt_buffer* cause) {
  const size_t size = strlen(message) + 1;
  dfrt_failure* failure = calloc(1, sizeof *failure + size);
  if (failure == NULL) {
    dfrt_buffer_release(cause);
    return NULL;
  }
  atomic_init(&failure->references, 1);
  failure->code = code;
  failure->node = node;
  failure->cause = cause;
  failure->message = memcpy(failure + 1, message, size);
  return failure;
}

dfrt_failure* dfrt_failure_retain(dfrt_failure* failure) {
  if (failure != NULL) atomic_fetch_add_explicit(&failure->references, 1, memory_order_relaxed);
  return failure;
}

void dfrt_failure_release(dfrt_failure* failure) {
  if (failure == NULL || atomic_fetch_sub_explicit(&failure->references, 1, memory_order_acq_rel) != 1)
    return;
  dfrt_buffer_release(failure->cause);
  free(failure);
}

DFRT_NOINLINE void dfrt_fault_set(dfrt_fault* fault, dflow_code code, const char* message,
                                  dfrt_buffer* cause) {
  if (fault->code != DFLOW_OK) {
    dfrt_buffer_release(cause);
    return;
  }
  *fault = (dfrt_fault){code, message != NULL ? strdup(message) : NULL, cause};
}

static void drop_cause(dfrt_buffer* cause) {
  free(cause->bytes);
  dfrt_buffer_recycle(cause);
}

dfrt_buffer* dfrt_cause_copy(dfrt_pool* pool, const void* bytes, uint64_t size) {
  void* copy = malloc(size);
  dfrt_buffer* cause = copy != NULL ? dfrt_buffer_foreign(pool, DFRT_ON_HEAP, NULL, drop_cause) : NULL;
  if (cause == NULL) {
    free(copy);
    return NULL;
  }
  cause->bytes = memcpy(copy, bytes, size);
  cause->size = size;
  return cause;
}

DFRT_NOINLINE void dfrt_fault_clear(dfrt_fault* fault) {
  free(fault->message);
  dfrt_buffer_release(fault->cause);
  *fault = (dfrt_fault){0};
}

void dfrt_fault_setf(dfrt_fault* fault, dflow_code code, const char* format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  dfrt_fault_set(fault, code, message, NULL);
}

dfrt_failure* dfrt_failure_from_fault(dfrt_fault* fault, uint32_t node, dflow_code code, const char* step,
                                      int32_t status) {
  dfrt_fault_setf(fault, code, "%s returned %d", step, status);
  dfrt_failure* failure = dfrt_failure_create(fault->code, node, fault->message != NULL ? fault->message : "",
                                              dfrt_buffer_retain(fault->cause));
  dfrt_fault_clear(fault);
  return failure;
}
