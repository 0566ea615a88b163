// The windows behind df.count_batch and df.time_batch. They are ordinary UDFs, which the runtime also calls
// to flush.
//
// A tensor that does not fit its window is a "misfit". It may be one odd item or the first of a new shape,
// and only a later tensor tells which, so it is set aside until then. With windows of four:
//
//   A A B A A    the window's shape goes on: B fails, and AAAA goes out
//   A A B B      the shape has changed: AA goes out short, and BB begins the next window
//   B A A        the same, so an odd item that opens a window goes out alone
#include <flow_func/meta_flow_func.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <unordered_map>

namespace {

using dflow::FlowMsg;
using dflow::detail::api;
using dflow::detail::Error;
using Shape = std::vector<int64_t>;

// Bounds what a stream keeps when no two of its tensors are alike. Beyond it, the oldest misfit fails.
constexpr size_t kMaxMisfits = 8;

struct Member {
  FlowMsg msg;
  dflow_hold* hold;  // of its transaction, if it may yet fail or be dropped
};
using Members = std::vector<Member>;

struct Window {
  Members members;
  Members misfits;     // since the last member, no two of them alike
  size_t fresh = 0;    // members that have not gone out yet
  int64_t opened = 0;  // when the first of those, or of the misfits, came

  bool IsWaiting() const { return fresh > 0 || !misfits.empty(); }
};

// One window for each stream_id.
class Windows : public dflow::MetaFlowFunc {
 public:
  // A run that is closed or cancelled flushes nothing, so what still waits is counted as dropped.
  ~Windows() override {
    for (const auto& [stream, window] : windows_) {
      for (size_t left = window.fresh + window.misfits.size(); left > 0; --left)
        api->settle(nullptr, nullptr, DFLOW_E_DROPPED, "");
    }
  }

  int32_t Proc(const std::vector<FlowMsg>& inputs) final {
    dflow_call* call = context_->Handle();
    const int64_t stream = api->call_meta(call)->stream_id;
    if (!inputs.empty() && Admit(inputs[0])) Add(inputs[0]);
    switch (api->flush_reason(call)) {
      case DFLOW_FLUSH_STREAM:
        Flush(stream);
        break;
      case DFLOW_FLUSH_DUE:
        if (Deadline(stream) <= api->call_time(call)) Flush(stream);
        break;
      case DFLOW_FLUSH_ANY:
        while (!waiting_.empty() && !Flush(waiting_.begin()->second)) continue;
        if (waiting_.empty()) windows_.clear();
        break;
      case DFLOW_FLUSH_NONE:
        break;
    }
    if (timeout_ >= 0) api->request_flush(call, Deadline(stream));
    return FLOW_FUNC_SUCCESS;
  }

 protected:
  virtual bool IsComplete(const Members& members) const = 0;

  double timeout_ = -1;
  int64_t axis_ = -1;
  size_t padded_length_ = 0;  // of a short window's new first axis
  size_t staying_count_ = 0;  // how many members of a complete window stay for the next
  bool drops_short_ = false;

 private:
  static std::string Describe(const FlowMsg& msg) {
    const dflow_payload& payload = *api->payload(msg.Handle());
    return dflow::detail::Describe(payload.dtype, static_cast<size_t>(payload.rank), payload.shape);
  }

  dflow_hold* Hold() { return api->hold(context_->Handle()); }

  void Settle(Member& member, dflow_code code, const char* message = "") {
    if (member.hold != nullptr || code != DFLOW_OK)
      api->settle(context_->Handle(), std::exchange(member.hold, nullptr), code, message);
  }

  // Fails a message that no window could take. Throwing would also lose its transaction's other items.
  bool Admit(const FlowMsg& msg) {
    std::string problem;
    try {
      const size_t rank = msg.GetTensor().GetShape().size();
      if (axis_ < 0 ? rank < DFLOW_MAX_RANK : static_cast<size_t>(axis_) < rank) return true;
      problem = Describe(msg) +
                (axis_ < 0 ? " has no room for another axis" : " has no axis " + std::to_string(axis_));
    } catch (const Error& not_a_tensor) {
      problem = not_a_tensor.what();
    }
    api->settle(context_->Handle(), Hold(), DFLOW_E_TYPE, problem.c_str());
    return false;
  }

  bool AreAlike(const FlowMsg& first, const FlowMsg& second) const {
    const dflow_payload &a = *api->payload(first.Handle()), &b = *api->payload(second.Handle());
    bool are_alike = a.rank == b.rank && api->have_one_dtype(first.Handle(), second.Handle());
    for (int32_t axis = 0; are_alike && axis < a.rank; ++axis)
      are_alike = axis == axis_ || a.shape[axis] == b.shape[axis];
    return are_alike;
  }

  // Fails the window's oldest `count` misfits.
  void FailMisfits(Window& window, size_t count) {
    const auto end = window.misfits.begin() + static_cast<ptrdiff_t>(count);
    for (auto misfit = window.misfits.begin(); misfit != end; ++misfit) {
      const std::string message =
          Describe(misfit->msg) + " cannot join a window of " + Describe(window.members.front().msg);
      Settle(*misfit, DFLOW_E_TYPE, message.c_str());
    }
    window.misfits.erase(window.misfits.begin(), end);
  }

  void Add(const FlowMsg& msg) {
    const int64_t stream = msg.GetStreamId();
    // Two ids may have one number, and must not share a window.
    const auto open = windows_.find(stream);
    if (open != windows_.end() && open->second.members.front().msg.GetStreamName() != msg.GetStreamName())
      Flush(stream);
    Window& window = windows_[stream];
    if (window.IsWaiting()) waiting_.erase({window.opened, stream});
    Place(window, msg);
    if (window.IsWaiting()) waiting_.emplace(window.opened, stream);
    if (window.members.empty()) windows_.erase(stream);
  }

  void Place(Window& window, const FlowMsg& msg) {
    Members& misfits = window.misfits;
    const auto is_like = [&](const Member& other) { return AreAlike(msg, other.msg); };
    if (window.members.empty() || is_like(window.members.front())) {
      FailMisfits(window, misfits.size());
    } else if (const auto twin = std::find_if(misfits.begin(), misfits.end(), is_like);
               twin != misfits.end()) {
      Member first = std::move(*twin);
      misfits.erase(twin);
      FailMisfits(window, misfits.size());
      EmitShort(window);
      Append(window, std::move(first));
    } else {
      NoteArrival(window);
      misfits.push_back({msg, Hold()});
      if (misfits.size() > kMaxMisfits) FailMisfits(window, 1);
      return;
    }
    Append(window, {msg, drops_short_ ? Hold() : nullptr});
  }

  void NoteArrival(Window& window) {
    if (!window.IsWaiting()) window.opened = api->call_time(context_->Handle());
  }

  void Append(Window& window, Member member) {
    if (!drops_short_) Settle(member, DFLOW_OK);
    NoteArrival(window);
    window.members.push_back(std::move(member));
    ++window.fresh;
    if (!IsComplete(window.members)) return;
    Emit(window);
    window.members.erase(window.members.begin(),
                         window.members.end() - static_cast<ptrdiff_t>(staying_count_));
  }

  // Empties the window. False if nothing went out.
  bool EmitShort(Window& window) {
    const bool is_dropped = drops_short_ && window.fresh > 0 && !IsComplete(window.members);
    if (is_dropped) SettleFresh(window, DFLOW_E_DROPPED);
    const bool has_emitted = window.fresh > 0 && Emit(window);
    window.members.clear();
    return has_emitted;
  }

  void SettleFresh(Window& window, dflow_code code) {
    for (; window.fresh > 0; --window.fresh)
      Settle(window.members[window.members.size() - window.fresh], code);
  }

  // Sends the window. Without memory, this call's transaction fails and the members are dropped.
  bool Emit(Window& window) {
    try {
      context_->SetOutput(0, Join(window.members));
    } catch (const Error& error) {
      SettleFresh(window, DFLOW_E_DROPPED);
      api->settle(context_->Handle(), Hold(), error.code, error.what());
      return false;
    }
    SettleFresh(window, DFLOW_OK);
    return true;
  }

  FlowMsg Join(const Members& members) {
    Shape shape = members.front().msg.GetTensor().GetShape();
    int64_t runs = 1;
    if (axis_ < 0) {
      shape.insert(shape.begin(), static_cast<int64_t>(std::max(members.size(), padded_length_)));
    } else {
      const size_t axis = static_cast<size_t>(axis_);
      for (size_t before = 0; before < axis; ++before) runs *= shape[before];
      shape[axis] = 0;
      for (const Member& member : members) shape[axis] += member.msg.GetTensor().GetShape()[axis];
    }
    const auto smaller = [](const Member& a, const Member& b) {
      return a.msg.GetTensor().GetDataSize() < b.msg.GetTensor().GetDataSize();
    };
    const FlowMsg joined =
        context_->AllocLike(std::max_element(members.begin(), members.end(), smaller)->msg, shape);
    char* target = static_cast<char*>(joined.GetTensor().GetMutableData());
    char* const end = target + joined.GetTensor().GetDataSize();
    for (int64_t run = 0; run < runs; ++run) {
      for (const Member& member : members) {
        const dflow_payload& payload = *api->payload(member.msg.Handle());
        const size_t size = payload.size / static_cast<size_t>(runs);
        target = std::copy_n(static_cast<const char*>(payload.data) + static_cast<size_t>(run) * size, size,
                             target);
      }
    }
    std::fill(target, end, 0);
    api->copy_meta(joined.Handle(), members.back().msg.Handle());
    joined.SetStartTime(members.front().msg.GetStartTime());
    return joined;
  }

  // Sends what the stream's window holds, and forgets the stream. False if nothing went out.
  bool Flush(int64_t stream) {
    auto entry = windows_.extract(stream);
    if (entry.empty()) return false;
    Window& window = entry.mapped();
    if (window.IsWaiting()) waiting_.erase({window.opened, stream});
    // A lone member is as likely to be the odd one as its misfits are, so then each goes out by itself.
    if (window.members.size() > 1) FailMisfits(window, window.misfits.size());
    bool has_emitted = EmitShort(window);
    for (Member& misfit : window.misfits) {
      window.members.push_back(std::move(misfit));
      window.fresh = 1;
      has_emitted |= EmitShort(window);
    }
    return has_emitted;
  }

  int64_t Deadline(int64_t stream) const {
    const auto window = windows_.find(stream);
    if (window == windows_.end() || !window->second.IsWaiting() || timeout_ >= 1e9) return INT64_MAX;
    return window->second.opened + static_cast<int64_t>(timeout_ * 1e9);
  }

  std::unordered_map<int64_t, Window> windows_;
  std::set<std::pair<int64_t, int64_t>> waiting_;  // (opened, stream) of each window that is waiting
};

class CountBatch final : public Windows {
 public:
  int32_t Init() override {
    bool pads = false;
    uint32_t stride = 0;
    context_->GetAttr("timeout", timeout_);
    context_->GetAttr("padding", pads);
    context_->GetAttr("slide_stride", stride);
    const int32_t status = context_->GetAttr("batch_size", size_);
    if (status != FLOW_FUNC_SUCCESS) return status;
    if (size_ == 0 || stride > size_) return FLOW_FUNC_ERR_PARAM_INVALID;
    padded_length_ = pads ? size_ : 0;
    staying_count_ = stride > 0 ? size_ - stride : 0;
    return FLOW_FUNC_SUCCESS;
  }

 private:
  bool IsComplete(const Members& members) const override { return members.size() >= size_; }

  uint32_t size_ = 0;
};

class TimeBatch final : public Windows {
 public:
  int32_t Init() override {
    context_->GetAttr("batch_dim", axis_);
    context_->GetAttr("drop_remainder", drops_short_);
    const int32_t status = context_->GetAttr("window", span_);
    // Without a span, no window is short.
    drops_short_ = drops_short_ && span_ >= 0;
    return status;
  }

 private:
  bool IsComplete(const Members& members) const override {
    // Ten frames of 0.1 s make a second, though their sums are a rounding short of it.
    const double start = members.front().msg.GetStartTime(), end = members.back().msg.GetEndTime();
    const double rounding = 1e-9 + 4 * std::numeric_limits<double>::epsilon() * std::max(end, -start);
    return span_ >= 0 && end - start + rounding >= span_;
  }

  double span_ = -1;
};

}  // namespace

REGISTER_FLOW_FUNC("_BuiltIn_CountBatch", CountBatch);
REGISTER_FLOW_FUNC("_BuiltIn_TimeBatch", TimeBatch);
