// The completion queue of one event loop.
#pragma once

#include "port.h"

typedef struct dfpy_loop_queue {
  PyObject ob_base;
  dfpy_port* port;
  dfrt_completions* completions;
  bool has_new_watch;  // a task has begun to wait since the loop's last turn began
  unsigned backoff;    // how many turns went without a poll after the last one that found nothing
  unsigned turns_to_skip;
} dfpy_loop_queue;
