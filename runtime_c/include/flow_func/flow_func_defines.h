// Statuses and dtypes.
#ifndef FLOW_FUNC_FLOW_FUNC_DEFINES_H_
#define FLOW_FUNC_FLOW_FUNC_DEFINES_H_

#include <dflow/udf.h>

#include <cstdint>

namespace dflow {

constexpr int32_t FLOW_FUNC_SUCCESS = DFLOW_STATUS_OK;
constexpr int32_t FLOW_FUNC_FAILED = DFLOW_STATUS_FAILED;
constexpr int32_t FLOW_FUNC_ERR_PARAM_INVALID = 164000;
constexpr int32_t FLOW_FUNC_ERR_ATTR_NOT_EXITS = 164001;
constexpr int32_t FLOW_FUNC_ERR_ATTR_NOT_EXISTS = FLOW_FUNC_ERR_ATTR_NOT_EXITS;
constexpr int32_t FLOW_FUNC_ERR_TIME_OUT_ERROR = 564001;
// From Init: call it again after a pause.
constexpr int32_t FLOW_FUNC_ERR_INIT_AGAIN = DFLOW_STATUS_INIT_AGAIN;
// From a proc: call it again after a pause, with the same inputs.
constexpr int32_t FLOW_FUNC_ERR_PROC_PENDING = DFLOW_STATUS_PROC_PENDING;
// From Dequeue. A queue proc may return it in place of a success.
constexpr int32_t FLOW_FUNC_ERR_END_OF_STREAM = 564004;
constexpr int32_t FLOW_FUNC_ERR_USER_DEFINE_START = 9900000;

enum class DataType : int32_t {
  kOther = DFLOW_DTYPE_OTHER,  // any NumPy dtype that is not listed; its bytes can be read and passed on
  kBool = DFLOW_BOOL,
  kInt8 = DFLOW_INT8,
  kInt16 = DFLOW_INT16,
  kInt32 = DFLOW_INT32,
  kInt64 = DFLOW_INT64,
  kUint8 = DFLOW_UINT8,
  kUint16 = DFLOW_UINT16,
  kUint32 = DFLOW_UINT32,
  kUint64 = DFLOW_UINT64,
  kUInt8 = kUint8,
  kUInt16 = kUint16,
  kUInt32 = kUint32,
  kUInt64 = kUint64,
  kFloat16 = DFLOW_FLOAT16,
  kFloat32 = DFLOW_FLOAT32,
  kFloat64 = DFLOW_FLOAT64,
  kComplex64 = DFLOW_COMPLEX64,
  kComplex128 = DFLOW_COMPLEX128,
};

}  // namespace dflow

// Their prefix keeps them apart already, so they need no `dflow::`.
using dflow::FLOW_FUNC_ERR_ATTR_NOT_EXISTS;
using dflow::FLOW_FUNC_ERR_ATTR_NOT_EXITS;
using dflow::FLOW_FUNC_ERR_END_OF_STREAM;
using dflow::FLOW_FUNC_ERR_INIT_AGAIN;
using dflow::FLOW_FUNC_ERR_PARAM_INVALID;
using dflow::FLOW_FUNC_ERR_PROC_PENDING;
using dflow::FLOW_FUNC_ERR_TIME_OUT_ERROR;
using dflow::FLOW_FUNC_ERR_USER_DEFINE_START;
using dflow::FLOW_FUNC_FAILED;
using dflow::FLOW_FUNC_SUCCESS;

#endif  // FLOW_FUNC_FLOW_FUNC_DEFINES_H_
