// An input of a queue proc. It is valid until the proc returns, on the proc's own thread.
#ifndef FLOW_FUNC_FLOW_MSG_QUEUE_H_
#define FLOW_FUNC_FLOW_MSG_QUEUE_H_

#include <flow_func/flow_msg.h>

namespace dflow {

class FlowMsgQueue {
 public:
  FlowMsgQueue(dflow_call* call, uint32_t input) : call_(call), input_(input) {}

  // The timeout is in seconds, and a negative one is none. FLOW_FUNC_ERR_TIME_OUT_ERROR when it passes, and
  // FLOW_FUNC_ERR_END_OF_STREAM when nothing more will come. The object's other procs may run meanwhile.
  int32_t Dequeue(FlowMsg& msg, double timeout = -1) const {
    dflow_msg* taken = nullptr;
    const dflow_code code = detail::api->dequeue(call_, input_, timeout, &taken);
    msg = FlowMsg::Adopt(taken);
    return code == DFLOW_OK          ? FLOW_FUNC_SUCCESS
           : code == DFLOW_E_TIMEOUT ? FLOW_FUNC_ERR_TIME_OUT_ERROR
           : code == DFLOW_E_CLOSED  ? FLOW_FUNC_ERR_END_OF_STREAM
                                     : FLOW_FUNC_ERR_PARAM_INVALID;
  }

 private:
  dflow_call* call_;
  uint32_t input_;
};

}  // namespace dflow

#endif  // FLOW_FUNC_FLOW_MSG_QUEUE_H_
