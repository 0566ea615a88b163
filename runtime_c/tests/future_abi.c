// A library from a later version of the ABI.
#include <dflow/udf.h>

__attribute__((visibility("default"))) const dflow_library* dflow_library_entry(const dflow_api* api) {
  static dflow_library library;
  library.abi_version = api->abi_version + 1;
  return &library;
}
