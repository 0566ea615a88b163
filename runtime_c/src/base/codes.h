// The names of error codes and dtypes. Each function gives NULL for an unknown number.
#pragma once

#include <dflow/udf.h>

const char* dfrt_code_name(dflow_code code);
const char* dfrt_dtype_name(dflow_dtype dtype);
// The code with this name, which must exist.
dflow_code dfrt_code_of(const char* name);
