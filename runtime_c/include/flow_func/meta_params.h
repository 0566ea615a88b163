// What a node knows about itself. It stays valid for as long as the UDF's object does.
#ifndef FLOW_FUNC_META_PARAMS_H_
#define FLOW_FUNC_META_PARAMS_H_

#include <flow_func/dflow_attr_value.h>

namespace dflow {

namespace detail {
struct Instance;
}

class MetaParams {
 public:
  explicit MetaParams(dflow_node* node) : node_(node) {}
  MetaParams(const MetaParams&) = delete;
  MetaParams& operator=(const MetaParams&) = delete;

  const char* GetName() const { return Params().name; }
  const char* GetDevice() const { return Params().device; }
  uint32_t GetReplica() const { return Params().replica; }
  // Over all the procs that the graph calls.
  size_t GetInputNum() const { return Params().input_count; }
  size_t GetOutputNum() const { return Params().output_count; }

  AttrValue GetAttr(const std::string& name) const {
    return AttrValue(detail::api->attr(node_, name.c_str()));
  }

  // As AttrValue::GetVal. If Init or a proc returns the failure, the error names the attribute.
  template <typename T>
  int32_t GetAttr(const std::string& name, T& value) const {
    const int32_t status = GetAttr(name).GetVal(value);
    if (status != FLOW_FUNC_SUCCESS) {
      refused_status_ = status;
      refusal_ = status == FLOW_FUNC_ERR_ATTR_NOT_EXITS
                     ? "it was given no attribute " + name
                     : "the attribute " + name + " is of another type, or out of range";
    }
    return status;
  }

 protected:
  dflow_node* node_;

 private:
  friend struct detail::Instance;

  const dflow_params& Params() const { return *detail::api->params(node_); }

  mutable int32_t refused_status_ = FLOW_FUNC_SUCCESS;
  mutable std::string refusal_;
};

}  // namespace dflow

#endif  // FLOW_FUNC_META_PARAMS_H_
