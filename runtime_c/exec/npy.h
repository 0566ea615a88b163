// NumPy's .npy files, of the dtypes that C++ knows.
#pragma once

#include <stdio.h>

#include "memory/message.h"

typedef struct dfex_problem {
  const char* code;
  const char* text;
} dfex_problem;

// Gives a tensor message; or NULL, and the reason in `problem`.
dflow_msg* dfex_npy_read(FILE* file, dfrt_pool* pool, dfex_problem* problem);
bool dfex_npy_write(FILE* file, const dflow_payload* tensor);
