// What a proc can do: allocate, send, and fail its transaction.
#ifndef FLOW_FUNC_META_RUN_CONTEXT_H_
#define FLOW_FUNC_META_RUN_CONTEXT_H_

#include <flow_func/flow_msg.h>
#include <flow_func/meta_params.h>

#include <cstring>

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

  FlowMsg ToFlowMsg(const Tensor& tensor) const { return tensor.Message(); }

  // Sends the message as it is now, once the proc has returned. An output may get none, one or several.
  int32_t SetOutput(uint32_t index, const FlowMsg& msg) const {
    const bool is_set = detail::api->set_output(Call("SetOutput"), index, msg.Handle()) == DFLOW_OK;
    return is_set ? FLOW_FUNC_SUCCESS : FLOW_FUNC_ERR_PARAM_INVALID;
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

  // Fails this transaction when the proc returns, and tells the nodes that have catch_exceptions=True.
  void RaiseException(int32_t code, uint64_t id) const {
    detail::api->raise_exception(Call("RaiseException"), code, id);
  }
  // True, once, in a call without inputs that was made to deliver an exception.
  bool GetException(int32_t& code, uint64_t& id) const {
    return detail::api->get_exception(Call("GetException"), &code, &id);
  }

 private:
  friend struct detail::Instance;

  dflow_call* Call(const char* what) const {
    if (call_ == nullptr)
      throw detail::Error(DFLOW_E_NODE_FAILED, std::string(what) + " works only inside a proc");
    return call_;
  }

  dflow_call* call_ = nullptr;
};

}  // namespace dflow

#endif  // FLOW_FUNC_META_RUN_CONTEXT_H_
