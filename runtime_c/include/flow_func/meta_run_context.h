// What a proc can do: allocate, send, and fail its transaction.
#ifndef FLOW_FUNC_META_RUN_CONTEXT_H_
#define FLOW_FUNC_META_RUN_CONTEXT_H_

#include <flow_func/flow_msg.h>
#include <flow_func/meta_params.h>
#include <flow_func/out_options.h>

#include <cstring>
#include <tuple>

namespace dflow {

class MetaRunContext : public MetaParams {
 public:
  using MetaParams::MetaParams;

  // Contents are not initialised. Past the run's memory_limit, these fail the transaction and do not return.
  FlowMsg AllocTensorMsg(const std::vector<int64_t>& shape, DataType dtype) const {
    return detail::AllocTensor(node_, shape, dtype);
  }
  // `type` is kRaw, or kUserDefined or above. Python receives bytes.
  FlowMsg AllocRawDataMsg(uint64_t size, MsgType type = MsgType::kRaw) const {
    if (type != MsgType::kRaw && type < MsgType::kUserDefined) {
      throw detail::Error(DFLOW_E_NODE_FAILED, "a raw message's type is kRaw, or kUserDefined or above");
    }
    dflow_msg* msg = detail::api->alloc_raw(node_, static_cast<int32_t>(type), size);
    if (msg != nullptr) return FlowMsg::Adopt(msg);
    throw detail::Error(DFLOW_E_MEMORY, "memory_limit leaves no room for " + std::to_string(size) + " bytes");
  }

  // One shape and one dtype for each tensor.
  FlowMsg AllocTensorListMsg(const std::vector<std::vector<int64_t>>& shapes,
                             const std::vector<DataType>& dtypes) const {
    if (shapes.size() != dtypes.size())
      throw detail::Error(DFLOW_E_NODE_FAILED, "a tensor list needs a dtype for each shape");
    std::vector<Tensor> tensors;
    for (size_t index = 0; index < shapes.size(); ++index)
      tensors.push_back(AllocTensorMsg(shapes[index], dtypes[index]).GetTensor());
    return ToFlowMsg(tensors);
  }
  // Of the model's dtype, even if that is kOther.
  FlowMsg AllocLike(const FlowMsg& model, const std::vector<int64_t>& shape) const {
    const int32_t rank = shape.size() <= DFLOW_MAX_RANK ? static_cast<int32_t>(shape.size()) : -1;
    return Allocated(
        detail::api->alloc_like(node_, model.GetTensor().Message().Handle(), rank, shape.data()));
  }

  FlowMsg ToFlowMsg(const Tensor& tensor) const { return tensor.Message(); }
  FlowMsg ToFlowMsg(const std::vector<Tensor>& tensors) const {
    std::vector<dflow_msg*> items;
    for (const Tensor& tensor : tensors) items.push_back(tensor.Message().Handle());
    return Allocated(detail::api->make_list(node_, items.data(), items.size()));
  }

  // Sends the message once the proc has returned; in a queue proc, at once. An output may get none, one or
  // several. Pointers into the message must not be written through afterwards: ask for its mutable data
  // again.
  int32_t SetOutput(uint32_t index, const FlowMsg& msg) const { return Send(index, msg, nullptr); }
  int32_t SetOutput(uint32_t index, const FlowMsg& msg, const OutOptions& options) const {
    return SetMultiOutputs(index, {msg}, options);
  }
  int32_t SetMultiOutputs(uint32_t index, const std::vector<FlowMsg>& messages,
                          const OutOptions& options = {}) const {
    const BalanceConfig* config = options.GetBalanceConfig();
    dflow_balance balance = config != nullptr ? ToBalance(*config, messages.size()) : dflow_balance{};
    int32_t status = FLOW_FUNC_SUCCESS;
    for (size_t at = 0; at < messages.size() && status == FLOW_FUNC_SUCCESS; ++at) {
      if (config != nullptr) std::tie(balance.row, balance.column) = config->GetDataPos()[at];
      status = Send(index, messages[at], config != nullptr ? &balance : nullptr);
    }
    return status;
  }

  // Copies `size` bytes of the transaction's user data, from `offset`. What the caller did not give is zeros.
  int32_t GetUserData(void* data, size_t size, size_t offset = 0) const {
    if (data == nullptr || offset > DFLOW_MAX_USER_DATA || size > DFLOW_MAX_USER_DATA - offset) {
      return FLOW_FUNC_ERR_PARAM_INVALID;
    }
    char padded[DFLOW_MAX_USER_DATA] = {};
    GetUserData().copy(padded, sizeof padded);
    std::memcpy(data, padded + offset, size);
    return FLOW_FUNC_SUCCESS;
  }
  // Exactly the bytes that the caller gave.
  std::string GetUserData() const {
    uint32_t size = 0;
    const void* data = detail::api->user_data(Call("GetUserData"), &size);
    return size > 0 ? std::string(static_cast<const char*>(data), size) : std::string();
  }

  // Runs one of the node's models= on tensors, in the order of its inputs, and gives all its outputs. If it
  // cannot, the transaction has failed with the reason, and the run goes on. Only on the proc's own thread.
  int32_t RunFlowModel(const std::string& name, const std::vector<FlowMsg>& inputs,
                       std::vector<FlowMsg>& outputs) const {
    std::vector<dflow_msg*> items;
    for (const FlowMsg& input : inputs) items.push_back(input.Handle());
    const FlowMsg given = Allocated(detail::api->make_list(node_, items.data(), items.size()));
    dflow_msg* results = detail::api->run_model(Call("RunFlowModel"), name.c_str(), given.Handle());
    outputs.clear();
    if (results == nullptr) return FLOW_FUNC_FAILED;
    const FlowMsg list = FlowMsg::Adopt(results);
    for (uint64_t at = 0; at < detail::api->list_size(results); ++at)
      outputs.push_back(Allocated(detail::api->list_item(results, at)));
    return FLOW_FUNC_SUCCESS;
  }

  // Fails this transaction when the proc returns, and tells the nodes that have catch_exceptions=True.
  void RaiseException(int32_t code, uint64_t id) const {
    detail::api->raise_exception(Call("RaiseException"), code, id);
  }
  // True, once, in a call without inputs that was made to deliver an exception.
  bool GetException(int32_t& code, uint64_t& id) const {
    return detail::api->get_exception(Call("GetException"), &code, &id);
  }

  // Whether nobody waits for this call any more: its transaction was cancelled or has timed out, or the run
  // is closing. A long proc may check it now and then, and return early.
  bool IsCancelled() const { return detail::api->is_cancelled(Call("IsCancelled")); }

  // For the built-in UDFs.
  dflow_call* Handle() const { return Call("the context"); }

 private:
  friend struct detail::Instance;

  static FlowMsg Allocated(dflow_msg* msg) {
    if (msg == nullptr) throw detail::Error(DFLOW_E_MEMORY, "memory_limit leaves no room for its output");
    return FlowMsg::Adopt(msg);
  }

  static dflow_balance ToBalance(const BalanceConfig& config, size_t message_count) {
    const BalanceWeight& weight = config.GetBalanceWeight();
    if (config.GetDataPos().size() != message_count)
      throw detail::Error(DFLOW_E_OPTION, "each message needs one position");
    if (!weight.matrix.empty() &&
        static_cast<int64_t>(weight.matrix.size()) != int64_t{weight.rows} * weight.columns) {
      throw detail::Error(DFLOW_E_OPTION, "the matrix needs one weight for each row and column");
    }
    const int32_t* weights = weight.matrix.empty() ? nullptr : weight.matrix.data();
    return {
        static_cast<dflow_affinity>(config.GetAffinityPolicy()), weight.rows, weight.columns, weights, 0, 0};
  }

  int32_t Send(uint32_t index, const FlowMsg& msg, const dflow_balance* balance) const {
    const dflow_code code = detail::api->set_output_at(Call("SetOutput"), index, msg.Handle(), balance);
    if (code == DFLOW_E_CLOSED) return FLOW_FUNC_ERR_END_OF_STREAM;
    return code == DFLOW_OK ? FLOW_FUNC_SUCCESS : FLOW_FUNC_ERR_PARAM_INVALID;
  }

  dflow_call* Call(const char* what) const {
    if (call_ == nullptr)
      throw detail::Error(DFLOW_E_NODE_FAILED, std::string(what) + " works only inside a proc");
    return call_;
  }

  dflow_call* call_ = nullptr;
};

}  // namespace dflow

#endif  // FLOW_FUNC_META_RUN_CONTEXT_H_
