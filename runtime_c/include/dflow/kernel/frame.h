// One call of a kernel: its messages, its failures, and the splitting of its loops.
#pragma once

#include <dflow/kernel/elements.h>
#include <dflow/udf.h>

// Marks code that runs once in a call. That is most of the source, and not worth optimising.
#define DFLOW_ONCE [[gnu::noinline, gnu::cold]]

namespace dflow::kernel {
namespace {

const dflow_api* api;

// The work in one piece of a split loop, in additions of one element: some tens of microseconds. A loop of
// fewer than four pieces would be over before another thread had woken.
constexpr double kPieceWork = 1 << 19;
constexpr int64_t kMinPieces = 4;

#define DFLOW_DTYPE_NAME(dtype, name, size) name,
constexpr const char* kDtypeNames[] = {DFLOW_DTYPES(DFLOW_DTYPE_NAME)};
#undef DFLOW_DTYPE_NAME

class Text {
 public:
  DFLOW_ONCE Text& operator<<(const char* part) {
    return Grow(__builtin_snprintf(End(), Room(), "%s", part));
  }
  DFLOW_ONCE Text& operator<<(int64_t part) {
    return Grow(__builtin_snprintf(End(), Room(), "%lld", static_cast<long long>(part)));
  }
  const char* Chars() const { return chars_; }

 private:
  char* End() { return chars_ + length_; }
  size_t Room() const { return sizeof chars_ - length_; }
  Text& Grow(int added) {
    length_ += Minimum(size_t(added), Room() - 1);
    return *this;
  }

  char chars_[1024];
  size_t length_ = 0;
};

// A buffer from the pool.
class Block {
 public:
  Block() = default;
  Block(const Block&) = delete;
  ~Block() { Release(); }
  DFLOW_ONCE void Release() {
    if (msg_ != nullptr) api->release(msg_);
    msg_ = nullptr;
  }
  template <class T>
  T* Data() const {
    return static_cast<T*>(api->mutable_data(msg_));
  }
  template <class T>
  DFLOW_ONCE void Fill(T value) const {
    T* data = Data<T>();
    for (uint64_t at = 0, count = api->payload(msg_)->size / sizeof(T); at < count; ++at) data[at] = value;
  }

 private:
  friend class Frame;
  dflow_msg* msg_ = nullptr;
};

// A method that returns false has failed the transaction.
class Frame {
 public:
  Frame(dflow_node* node, dflow_call* call, dflow_msg* const* inputs, uint32_t count, bool is_fused)
      : node_(node), call_(call), inputs_(inputs), count_(count), is_fused_(is_fused) {}

  DFLOW_ONCE bool Has(uint32_t input, dflow_dtype dtype, int32_t rank) const {
    if (input >= count_) return false;
    const dflow_payload& payload = *api->payload(inputs_[input]);
    return payload.type == DFLOW_MSG_TENSOR && payload.dtype == dtype && payload.rank == rank;
  }
  DFLOW_ONCE int64_t Size(uint32_t input, int32_t axis) const {
    return api->payload(inputs_[input])->shape[axis];
  }
  template <class T>
  const T* Data(uint32_t input) const {
    return static_cast<const T*>(api->payload(inputs_[input])->data);
  }

  DFLOW_ONCE bool Fail(dflow_code code, const Text& text) const {
    api->fail(node_, code, text.Chars());
    return false;
  }

  DFLOW_ONCE bool Reject(uint32_t input, const char* parameter, const char* expected) const {
    Text text;
    text << "it cannot take this value for " << parameter << "\nexpected  " << expected << "\nreceived  ";
    const dflow_payload* payload = input < count_ ? api->payload(inputs_[input]) : nullptr;
    if (payload == nullptr || payload->type != DFLOW_MSG_TENSOR) {
      return Fail(DFLOW_E_TYPE, text << "something that is not a plain NumPy array or scalar");
    }
    Describe(text, payload->dtype, payload->rank, payload->shape);
    if (input > 0) text << "\na name is one size in all the inputs of a call";
    return Fail(DFLOW_E_TYPE, text);
  }

  template <int32_t kRank>
  bool Allocate(Block& block, dflow_dtype dtype, const int64_t (&shape)[kRank]) const {
    return Keep(block, api->alloc_tensor(node_, dtype, kRank, shape), dtype, kRank, shape);
  }
  bool Allocate(Block& block, dflow_dtype dtype) const {
    return Keep(block, api->alloc_tensor(node_, dtype, 0, nullptr), dtype, 0, nullptr);
  }
  bool AllocateScalar(Block& block, dflow_dtype dtype) const {
    return Keep(block, api->alloc_scalar(node_, dtype), dtype, 0, nullptr);
  }

  // Calls `part(begin, end)` on pieces of [0, extent) that begin at multiples of `grain`, some perhaps on
  // other threads. `work` is that of one turn; if there is none, nothing is called.
  template <class Part>
  void Split(int64_t extent, int64_t grain, double work, Part part) const {
    Pieces pieces = {extent, extent, &part, [](const void* self, int64_t begin, int64_t end) {
                       (*static_cast<const Part*>(self))(begin, end);
                     }};
    Run(pieces, grain, work);
  }

  template <class... Blocks>
  bool Send(const Blocks&... outputs) const {
    dflow_msg* const msgs[] = {outputs.msg_...};
    return SendAll(msgs, sizeof...(outputs));
  }

 private:
  struct Pieces {
    int64_t extent;
    int64_t length;
    const void* part;
    void (*call)(const void* part, int64_t begin, int64_t end);
  };

  static void RunPiece(void* context, uint64_t piece) {
    const Pieces& pieces = *static_cast<const Pieces*>(context);
    const int64_t begin = int64_t(piece) * pieces.length;
    pieces.call(pieces.part, begin, Minimum(begin + pieces.length, pieces.extent));
  }

  DFLOW_ONCE void Run(Pieces& pieces, int64_t grain, double work) const {
    if (pieces.extent <= 0 || work <= 0) return;
    if (work * double(pieces.extent) < kMinPieces * kPieceWork) return RunPiece(&pieces, 0);
    pieces.length = (int64_t(kPieceWork / work) / grain + 1) * grain;
    api->split(call_, uint64_t((pieces.extent - 1) / pieces.length + 1), RunPiece, &pieces);
  }

  DFLOW_ONCE static void Describe(Text& text, dflow_dtype dtype, int32_t rank, const int64_t* shape) {
    text << (dtype == DFLOW_DTYPE_OTHER ? "another dtype or byte order" : kDtypeNames[dtype]) << "[";
    for (int32_t axis = 0; axis < rank; ++axis) text << (axis > 0 ? " " : "") << shape[axis];
    text << "]";
  }

  DFLOW_ONCE bool Keep(Block& block, dflow_msg* msg, dflow_dtype dtype, int32_t rank,
                       const int64_t* shape) const {
    if ((block.msg_ = msg) != nullptr) return true;
    Text text;
    Describe(text << "there is no memory, within memory_limit, for ", dtype, rank, shape);
    return Fail(DFLOW_E_MEMORY, text);
  }

  // What a fused kernel gives belongs to a node further down, and travels there as one list.
  DFLOW_ONCE bool SendAll(dflow_msg* const* msgs, uint32_t count) const {
    Block list;
    if (is_fused_ && !Keep(list, api->make_list(node_, msgs, count), DFLOW_UINT64, 0, nullptr)) return false;
    for (uint32_t output = 0; output < (is_fused_ ? 1 : count); ++output) {
      if (api->set_output(call_, output, is_fused_ ? list.msg_ : msgs[output]) != DFLOW_OK) return false;
    }
    return true;
  }

  dflow_node* node_;
  dflow_call* call_;
  dflow_msg* const* inputs_;
  uint32_t count_;
  bool is_fused_;
};

template <bool (*kRun)(const Frame&), bool kIsFused>
int32_t Call(void* self, const void*, dflow_call* call, dflow_msg* const* inputs, uint32_t count) {
  const Frame frame(static_cast<dflow_node*>(self), call, inputs, count, kIsFused);
  return kRun(frame) ? DFLOW_STATUS_OK : DFLOW_STATUS_FAILED;
}

}  // namespace
}  // namespace dflow::kernel
