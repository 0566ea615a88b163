// The windows behind df.count_batch and df.time_batch. They are ordinary UDFs, which the runtime also calls
// to flush.
#include <flow_func/meta_flow_func.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

namespace {

using dflow::FlowMsg;
using dflow::detail::api;
using dflow::detail::Error;
using Shape = std::vector<int64_t>;

struct Window {
  std::deque<FlowMsg> members;
  size_t fresh = 0;    // members that have not gone out yet
  int64_t opened = 0;  // when the first of those came
};

// One window for each stream_id.
class Windows : public dflow::MetaFlowFunc {
 public:
  int32_t Proc(const std::vector<FlowMsg>& inputs) final {
    dflow_call* call = context_->Handle();
    if (!inputs.empty()) Add(inputs[0]);
    switch (api->flush_reason(call)) {
      case DFLOW_FLUSH_STREAM:
        Flush(windows_.find(api->call_meta(call)->stream_id));
        break;
      case DFLOW_FLUSH_DUE:
        if (Deadline() <= api->call_time(call)) Flush(Oldest());
        break;
      case DFLOW_FLUSH_ANY:
        while (!windows_.empty() && !Flush(Oldest())) continue;
        break;
      case DFLOW_FLUSH_NONE:
        break;
    }
    if (timeout_ >= 0) api->request_flush(call, Deadline());
    return FLOW_FUNC_SUCCESS;
  }

 protected:
  // Gives the window out if it is complete, and drops the members that do not stay.
  virtual void Grown(Window& window) = 0;
  // False if it gives nothing.
  virtual bool EmitShort(Window& window) = 0;

  // `length` is that of a new first axis, and is padded with zeros.
  void Emit(Window& window, int64_t length) {
    // Even if there is no memory for it, so that one failure does not come back with every later member.
    window.fresh = 0;
    const std::deque<FlowMsg> members = std::exchange(window.members, {});
    Shape shape = members.front().GetTensor().GetShape();
    int64_t runs = 1;
    if (axis_ < 0) {
      shape.insert(shape.begin(), length);
    } else {
      const size_t axis = static_cast<size_t>(axis_);
      for (size_t before = 0; before < axis; ++before) runs *= shape[before];
      shape[axis] = 0;
      for (const FlowMsg& member : members) shape[axis] += member.GetTensor().GetShape()[axis];
    }
    const auto larger = [](const FlowMsg& a, const FlowMsg& b) {
      return a.GetTensor().GetDataSize() < b.GetTensor().GetDataSize();
    };
    const FlowMsg joined =
        context_->AllocLike(*std::max_element(members.begin(), members.end(), larger), shape);
    char* target = static_cast<char*>(joined.GetTensor().GetMutableData());
    char* const end = target + joined.GetTensor().GetDataSize();
    for (int64_t run = 0; run < runs; ++run) {
      for (const FlowMsg& member : members) {
        const dflow_payload& payload = *api->payload(member.Handle());
        const size_t size = payload.size / static_cast<size_t>(runs);
        target = std::copy_n(static_cast<const char*>(payload.data) + static_cast<size_t>(run) * size, size,
                             target);
      }
    }
    std::fill(target, end, 0);
    api->copy_meta(joined.Handle(), members.back().Handle());
    joined.SetStartTime(members.front().GetStartTime());
    context_->SetOutput(0, joined);
  }

  double timeout_ = -1;
  int64_t axis_ = -1;

 private:
  using Entry = std::map<int64_t, Window>::iterator;

  static std::string Describe(const FlowMsg& msg) {
    const dflow_payload& payload = *api->payload(msg.Handle());
    return dflow::detail::Describe(payload.dtype, static_cast<size_t>(payload.rank), payload.shape);
  }

  void Check(const FlowMsg& member, const FlowMsg* earlier) const {
    Shape shape = member.GetTensor().GetShape();
    if (axis_ < 0 ? shape.size() == DFLOW_MAX_RANK : static_cast<size_t>(axis_) >= shape.size()) {
      throw Error(DFLOW_E_TYPE, Describe(member) + (axis_ < 0 ? " has no room for another axis"
                                                              : " has no axis " + std::to_string(axis_)));
    }
    if (earlier == nullptr) return;
    const Shape wanted = earlier->GetTensor().GetShape();
    if (axis_ >= 0) shape[static_cast<size_t>(axis_)] = wanted[static_cast<size_t>(axis_)];
    if (shape != wanted || !api->have_one_dtype(member.Handle(), earlier->Handle())) {
      throw Error(DFLOW_E_TYPE, Describe(member) + " cannot join a window of " + Describe(*earlier));
    }
  }

  void Add(const FlowMsg& member) {
    const Entry found = windows_.find(member.GetStreamId());
    Check(member, found != windows_.end() && !found->second.members.empty() ? &found->second.members.front()
                                                                            : nullptr);
    Window& window = windows_[member.GetStreamId()];
    if (window.fresh++ == 0) window.opened = api->call_time(context_->Handle());
    window.members.push_back(member);
    Grown(window);
    if (window.members.empty()) windows_.erase(member.GetStreamId());
  }

  // The next window starts afresh.
  bool Flush(Entry entry) {
    if (entry == windows_.end()) return false;
    Window window = std::move(entry->second);
    windows_.erase(entry);
    return window.fresh > 0 && EmitShort(window);
  }

  Entry Oldest() {
    return std::min_element(windows_.begin(), windows_.end(), [](const auto& a, const auto& b) {
      return std::pair(a.second.fresh == 0, a.second.opened) <
             std::pair(b.second.fresh == 0, b.second.opened);
    });
  }

  int64_t Deadline() {
    const Entry oldest = Oldest();
    const bool is_waiting = oldest != windows_.end() && oldest->second.fresh > 0 && timeout_ < 1e9;
    return is_waiting ? oldest->second.opened + static_cast<int64_t>(timeout_ * 1e9) : INT64_MAX;
  }

  std::map<int64_t, Window> windows_;
};

class CountBatch final : public Windows {
 public:
  int32_t Init() override {
    context_->GetAttr("timeout", timeout_);
    context_->GetAttr("padding", pads_);
    context_->GetAttr("slide_stride", stride_);
    const int32_t status = context_->GetAttr("batch_size", size_);
    return status == FLOW_FUNC_SUCCESS && (size_ == 0 || stride_ > size_) ? FLOW_FUNC_ERR_PARAM_INVALID
                                                                          : status;
  }

 private:
  void Grown(Window& window) override {
    if (window.members.size() < size_) return;
    std::deque<FlowMsg> staying(window.members.begin() + (stride_ > 0 ? stride_ : size_),
                                window.members.end());
    Emit(window, size_);
    window.members = std::move(staying);
  }

  bool EmitShort(Window& window) override {
    Emit(window, pads_ ? size_ : static_cast<int64_t>(window.members.size()));
    return true;
  }

  uint32_t size_ = 0;
  uint32_t stride_ = 0;
  bool pads_ = false;
};

class TimeBatch final : public Windows {
 public:
  int32_t Init() override {
    context_->GetAttr("batch_dim", axis_);
    context_->GetAttr("drop_remainder", drops_remainder_);
    return context_->GetAttr("window", span_);
  }

 private:
  void Grown(Window& window) override {
    // Ten frames of 0.1 s make a second, though their sums are a rounding short of it.
    const double start = window.members.front().GetStartTime(), end = window.members.back().GetEndTime();
    const double rounding = 1e-9 + 4 * std::numeric_limits<double>::epsilon() * std::max(end, -start);
    if (span_ >= 0 && end - start + rounding >= span_)
      Emit(window, static_cast<int64_t>(window.members.size()));
  }

  bool EmitShort(Window& window) override {
    // Without a span, no window is short.
    if (drops_remainder_ && span_ >= 0) return false;
    Emit(window, static_cast<int64_t>(window.members.size()));
    return true;
  }

  double span_ = -1;
  bool drops_remainder_ = false;
};

}  // namespace

REGISTER_FLOW_FUNC("_BuiltIn_CountBatch", CountBatch);
REGISTER_FLOW_FUNC("_BuiltIn_TimeBatch", TimeBatch);
