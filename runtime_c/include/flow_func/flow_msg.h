// Messages and tensors. Both are counted handles: copying one copies no data, and one that is kept stays
// valid.
#ifndef FLOW_FUNC_FLOW_MSG_H_
#define FLOW_FUNC_FLOW_MSG_H_

#include <flow_func/detail/base.h>

#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace dflow {

enum class MsgType : int32_t {
  kTensor = DFLOW_MSG_TENSOR,
  kRaw = DFLOW_MSG_RAW,
  kTensorList = DFLOW_MSG_TENSOR_LIST,
  kObject = DFLOW_MSG_OBJECT,  // a Python object, which C++ can only pass on
  kNone = DFLOW_MSG_NONE,
  kUserDefined = DFLOW_MSG_USER,  // and above: raw bytes
};

// Not scoped, so that flags combine with | and &.
enum FlowFlag : uint32_t { kEos = DFLOW_FLAG_EOS, kSeg = DFLOW_FLAG_SEG };

class Tensor;

namespace detail {
struct Instance;
}

class FlowMsg {
 public:
  FlowMsg() = default;
  FlowMsg(const FlowMsg& other) : msg_(other.msg_ != nullptr ? detail::api->retain(other.msg_) : nullptr) {}
  FlowMsg(FlowMsg&& other) noexcept : msg_(std::exchange(other.msg_, nullptr)) {}
  FlowMsg& operator=(FlowMsg other) noexcept {
    std::swap(msg_, other.msg_);
    return *this;
  }
  ~FlowMsg() {
    if (msg_ != nullptr) detail::api->release(msg_);
  }

  // False for one that was default-constructed or moved from.
  explicit operator bool() const { return msg_ != nullptr; }

  MsgType GetMsgType() const { return static_cast<MsgType>(Payload().type); }
  // Fails the transaction unless the message is a tensor.
  Tensor GetTensor() const;
  // Of a tensor list, such as df.gather gives; a tensor counts as a list of one.
  std::vector<Tensor> GetTensorList() const;

  // FLOW_FUNC_ERR_PARAM_INVALID unless the message is raw, user-defined or a tensor. The second form is for
  // writing, and first copies a buffer that has another reader.
  int32_t GetRawData(const void*& data, uint64_t& size) const {
    data = Payload().data;
    size = Payload().size;
    return data != nullptr ? FLOW_FUNC_SUCCESS : FLOW_FUNC_ERR_PARAM_INVALID;
  }
  int32_t GetRawData(void*& data, uint64_t& size) const {
    data = Payload().data != nullptr ? MutableData() : nullptr;
    size = Payload().size;
    return data != nullptr ? FLOW_FUNC_SUCCESS : FLOW_FUNC_ERR_PARAM_INVALID;
  }

  // An output inherits from the call's first input whatever is not set on it.
  int32_t GetRetCode() const { return Meta().ret_code; }
  uint64_t GetTransactionId() const { return Meta().trans_id; }
  // For a stream_id that is a str, GetStreamId() gives its hash and GetStreamName() the str.
  int64_t GetStreamId() const { return Meta().stream_id; }
  std::optional<std::string> GetStreamName() const {
    uint64_t size = 0;
    const char* text = detail::api->stream_name(Handle(), &size);
    return text != nullptr ? std::optional(std::string(text, size)) : std::nullopt;
  }
  uint32_t GetFlowFlags() const { return Meta().flags; }
  uint32_t GetDataLabel() const { return Meta().data_label; }
  uint32_t GetRouteLabel() const { return Meta().route_label; }
  double GetStartTime() const { return Meta().start_time; }
  double GetEndTime() const { return Meta().end_time; }

  // Sending a message whose code is not 0 fails its transaction.
  void SetRetCode(int32_t code) const { Set(DFLOW_META_RET_CODE, &dflow_meta::ret_code, code); }
  void SetTransactionId(uint64_t id) const { Set(DFLOW_META_TRANS_ID, &dflow_meta::trans_id, id); }
  void SetStreamId(int64_t id) const { Set(DFLOW_META_STREAM_ID, &dflow_meta::stream_id, id); }
  // Fails the transaction if the name has more than 64 bytes.
  void SetStreamName(std::string_view name) const {
    const dflow_code code = detail::api->set_stream_name(Handle(), name.data(), name.size());
    if (code == DFLOW_E_OPTION) throw detail::Error(code, "a stream's name may have up to 64 bytes");
    if (code != DFLOW_OK) throw detail::Error(code, "there is no memory for a stream's name");
  }
  void SetFlowFlags(uint32_t flags) const { Set(DFLOW_META_FLAGS, &dflow_meta::flags, flags); }
  void SetStartTime(double seconds) const { Set(DFLOW_META_START_TIME, &dflow_meta::start_time, seconds); }
  void SetEndTime(double seconds) const { Set(DFLOW_META_END_TIME, &dflow_meta::end_time, seconds); }

  // For the other headers. Takes the reference.
  static FlowMsg Adopt(dflow_msg* msg) {
    FlowMsg adopted;
    adopted.msg_ = msg;
    return adopted;
  }
  dflow_msg* Handle() const {
    if (msg_ == nullptr) throw detail::Error(DFLOW_E_NODE_FAILED, "it used an empty FlowMsg or Tensor");
    return msg_;
  }

 private:
  friend class Tensor;
  friend struct detail::Instance;

  const dflow_payload& Payload() const { return *detail::api->payload(Handle()); }
  const dflow_meta& Meta() const { return *detail::api->meta(Handle()); }

  void* MutableData() const {
    void* data = detail::api->mutable_data(Handle());
    if (data == nullptr)
      throw detail::Error(DFLOW_E_MEMORY, "memory_limit leaves no room to copy a shared buffer");
    return data;
  }

  template <typename T>
  void Set(uint32_t field, T dflow_meta::* member, T value) const {
    dflow_meta meta = {};
    meta.*member = value;
    detail::api->set_meta(Handle(), field, &meta);
  }

  dflow_msg* msg_ = nullptr;
};

namespace detail {

template <typename T, typename = void>
struct IsComplex : std::false_type {};
template <typename T>
struct IsComplex<T, std::void_t<decltype(std::declval<T>().imag())>> : std::true_type {};

// Whether elements of the dtype may be read as T.
template <typename T>
constexpr bool Holds(dflow_dtype dtype) {
  if constexpr (std::is_void_v<T>) {
    return true;
  } else if constexpr (std::is_same_v<T, bool>) {
    return dtype == DFLOW_BOOL;
  } else if constexpr (std::is_integral_v<T>) {
    const int first = std::is_signed_v<T> ? DFLOW_INT8 : DFLOW_UINT8;
    const bool is_half_as_bits = std::is_same_v<T, uint16_t> && dtype == DFLOW_FLOAT16;
    return is_half_as_bits || (sizeof(T) <= 8 && dtype == first + __builtin_ctz(sizeof(T)));
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) <= 8 && dtype == DFLOW_FLOAT16 + __builtin_ctz(sizeof(T)) - 1;
  } else if constexpr (IsComplex<T>::value) {
    return (sizeof(T) == 8 && dtype == DFLOW_COMPLEX64) || (sizeof(T) == 16 && dtype == DFLOW_COMPLEX128);
  } else {
    static_assert(sizeof(T) == 2,
                  "use bool, an integer, float, double, std::complex, a 16-bit float or void");
    return dtype == DFLOW_FLOAT16;
  }
}

}  // namespace detail

// C-contiguous. It is its message seen as an array: a change to one is a change to the other.
class Tensor {
 public:
  Tensor() = default;

  std::vector<int64_t> GetShape() const {
    const dflow_payload& payload = msg_.Payload();
    return {payload.shape, payload.shape + payload.rank};
  }
  DataType GetDataType() const { return static_cast<DataType>(msg_.Payload().dtype); }
  // In bytes.
  uint64_t GetDataSize() const { return msg_.Payload().size; }
  int64_t GetElementCnt() const {
    const dflow_payload& payload = msg_.Payload();
    int64_t count = 1;
    for (int32_t axis = 0; axis < payload.rank; ++axis) count *= payload.shape[axis];
    return count;
  }

  // Both fail the transaction if T is not the dtype. `void` takes any.
  template <typename T = void>
  const T* GetData() const {
    Require<T>();
    return static_cast<const T*>(msg_.Payload().data);
  }
  // First copies a buffer that has another reader.
  template <typename T = void>
  T* GetMutableData() const {
    Require<T>();
    return static_cast<T*>(msg_.MutableData());
  }

  // FLOW_FUNC_ERR_PARAM_INVALID, changing nothing, unless the number of elements stays the same.
  int32_t Reshape(const std::vector<int64_t>& shape) const {
    const bool fits = shape.size() <= DFLOW_MAX_RANK &&
                      detail::api->reshape(msg_.Handle(), static_cast<int32_t>(shape.size()), shape.data());
    return fits ? FLOW_FUNC_SUCCESS : FLOW_FUNC_ERR_PARAM_INVALID;
  }

  // For the other headers.
  const FlowMsg& Message() const { return msg_; }

 private:
  friend class FlowMsg;
  explicit Tensor(FlowMsg msg) : msg_(std::move(msg)) {}

  template <typename T>
  void Require() const {
    using Element = std::remove_cv_t<T>;
    const dflow_payload& payload = msg_.Payload();
    if (detail::Holds<Element>(payload.dtype)) return;
    int wanted = DFLOW_BOOL;
    while (wanted < DFLOW_COMPLEX128 && !detail::Holds<Element>(static_cast<dflow_dtype>(wanted))) ++wanted;
    throw detail::Error(
        DFLOW_E_TYPE, "it reads " + detail::NameOf(static_cast<dflow_dtype>(wanted)) + " from a tensor of " +
                          detail::Describe(payload.dtype, static_cast<size_t>(payload.rank), payload.shape));
  }

  FlowMsg msg_;
};

inline Tensor FlowMsg::GetTensor() const {
  const MsgType type = GetMsgType();
  if (type == MsgType::kTensor) return Tensor(*this);
  const char* received = type == MsgType::kObject
                             ? "a Python object; send a NumPy scalar, or a plain array (np.asarray)"
                         : type == MsgType::kNone       ? "None"
                         : type == MsgType::kTensorList ? "a tensor list"
                                                        : "raw bytes";
  throw detail::Error(DFLOW_E_TYPE, std::string("it reads a tensor from ") + received);
}

inline std::vector<Tensor> FlowMsg::GetTensorList() const {
  if (GetMsgType() != MsgType::kTensorList) return {GetTensor()};
  std::vector<Tensor> tensors;
  for (uint64_t index = 0; index < detail::api->list_size(msg_); ++index) {
    const FlowMsg item = Adopt(detail::api->list_item(msg_, index));
    if (!item) throw detail::Error(DFLOW_E_MEMORY, "memory_limit leaves no room to read a tensor list");
    tensors.push_back(item.GetTensor());
  }
  return tensors;
}

namespace detail {

inline FlowMsg AllocTensor(dflow_node* node, const std::vector<int64_t>& shape, DataType type) {
  const auto dtype = static_cast<dflow_dtype>(type);
  bool is_valid = shape.size() <= DFLOW_MAX_RANK && type > DataType::kOther && type <= DataType::kComplex128;
  for (const int64_t size : shape) is_valid = is_valid && size >= 0;
  dflow_msg* msg =
      is_valid ? api->alloc_tensor(node, dtype, static_cast<int32_t>(shape.size()), shape.data()) : nullptr;
  if (msg != nullptr) return FlowMsg::Adopt(msg);
  const std::string tensor = Describe(dtype, shape.size(), shape.data());
  if (!is_valid) throw Error(DFLOW_E_TYPE, "there can be no tensor of " + tensor);
  throw Error(DFLOW_E_MEMORY, "memory_limit leaves no room for a tensor of " + tensor);
}

}  // namespace detail

// For code that has no context at hand. It works on the thread of an Init or a proc.
class FlowBufferFactory {
 public:
  // Its contents are not initialised.
  static Tensor AllocTensor(const std::vector<int64_t>& shape, DataType dtype) {
    return detail::AllocTensor(nullptr, shape, dtype).GetTensor();
  }
};

}  // namespace dflow

#endif  // FLOW_FUNC_FLOW_MSG_H_
