// The names of error codes and dtypes. Each function gives NULL for an unknown number.
#ifndef DFRT_BASE_CODES_H_
#define DFRT_BASE_CODES_H_

#include <dflow/udf.h>

const char* dfrt_code_name(dflow_code code);
const char* dfrt_dtype_name(dflow_dtype dtype);
// The code with this name, which must exist.
dflow_code dfrt_code_of(const char* name);

#endif  // DFRT_BASE_CODES_H_
