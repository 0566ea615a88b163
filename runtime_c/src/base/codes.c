#include "base/codes.h"

#include <string.h>

#define NAME_OF(enumerator, name) name,
#define NAME_OF_DTYPE(enumerator, name, size) name,
#define LOOK_UP(names, index) ((size_t)(index) < sizeof names / sizeof *names ? names[index] : NULL)

const char* dfrt_code_name(dflow_code code) {
  static const char* const names[] = {DFLOW_CODES(NAME_OF)};
  return LOOK_UP(names, code);
}

dflow_code dfrt_code_of(const char* name) {
  dflow_code code = DFLOW_OK;
  while (strcmp(dfrt_code_name(code), name) != 0) code++;
  return code;
}

const char* dfrt_dtype_name(dflow_dtype dtype) {
  static const char* const names[] = {DFLOW_DTYPES(NAME_OF_DTYPE)};
  return LOOK_UP(names, dtype);
}
