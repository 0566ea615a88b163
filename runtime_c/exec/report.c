#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "exec.h"

static atomic_bool has_failed;
static _Thread_local dfex_error last_error;

const dfex_error* dfex_last_error(void) { return &last_error; }

void dfex_set_last_error(const char* code, const char* message) {
  last_error.code = code;
  snprintf(last_error.message, sizeof last_error.message, "%.*s", (int)strcspn(message, "\n"), message);
}

int dfex_exit_status(void) { return has_failed ? EXIT_FAILURE : EXIT_SUCCESS; }

void dfex_report_error(const char* code, const char* format, ...) {
  va_list arguments;
  char message[sizeof last_error.message];
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  dfex_set_last_error(code, message);
  va_start(arguments, format);
  flockfile(stderr);
  fprintf(stderr, "%s: ", code);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  funlockfile(stderr);
  va_end(arguments);
  has_failed = true;
}

void dfex_report_file_error(const char* verb, const char* path) {
  const char* code = errno == EACCES || errno == EPERM || errno == EROFS    ? "io.permission_denied"
                     : errno == ENOSPC || errno == EDQUOT || errno == EFBIG ? "resource.memory"
                                                                            : "io.file_not_found";
  dfex_report_error(code, "cannot %s %s: %s", verb, path, strerror(errno));
}

void dfex_report_failure(const dfrt_graph_desc* graph, dfrt_failure* failure, const char* source) {
  dfex_report_error(dfrt_code_name(failure->code), "%s failed%s%s: %s",
                    failure->node != DFRT_NO_NODE ? graph->nodes[failure->node].name : "the run",
                    source != NULL ? " on " : "", source != NULL ? source : "", failure->message);
  dfrt_failure_release(failure);
}

void* dfex_need(void* allocated) {
  if (allocated != NULL) return allocated;
  DFEX_DIE("resource.memory", "the system has run out of memory");
}

void dfex_start_thread(pthread_t* thread, void* (*work)(void*), void* argument) {
  if (pthread_create(thread, NULL, work, argument) != 0) dfex_need(NULL);
}

char* dfex_format(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char* text;
  if (vasprintf(&text, format, arguments) < 0) text = NULL;
  va_end(arguments);
  return dfex_need(text);
}
