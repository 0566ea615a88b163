// A node's attributes: the keyword arguments that it was constructed with in Python.
#ifndef FLOW_FUNC_DFLOW_ATTR_VALUE_H_
#define FLOW_FUNC_DFLOW_ATTR_VALUE_H_

#include <flow_func/detail/base.h>

#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

namespace dflow {

class AttrValue {
 public:
  explicit AttrValue(const dflow_attr_value* value = nullptr) : value_(value) {}

  // False if the node has no such attribute.
  explicit operator bool() const { return value_ != nullptr; }

  // T is bool, an integer, a float, std::string, DataType, or a std::vector of any of these. An int may be
  // read as a float. On FLOW_FUNC_ERR_ATTR_NOT_EXITS, or FLOW_FUNC_ERR_PARAM_INVALID for another type or a
  // value out of range, `result` is unchanged.
  template <typename T>
  int32_t GetVal(T& result) const {
    if (value_ == nullptr) return FLOW_FUNC_ERR_ATTR_NOT_EXITS;
    T read{};
    if (!Read(*value_, read)) return FLOW_FUNC_ERR_PARAM_INVALID;
    result = std::move(read);
    return FLOW_FUNC_SUCCESS;
  }

 private:
  static bool Read(const dflow_attr_value& value, bool& result) {
    result = value.integer != 0;
    return value.kind == DFLOW_ATTR_BOOL;
  }

  static bool Read(const dflow_attr_value& value, std::string& result) {
    if (value.kind == DFLOW_ATTR_STRING) result.assign(value.text, value.size);
    return value.kind == DFLOW_ATTR_STRING;
  }

  static bool Read(const dflow_attr_value& value, DataType& result) {
    result = static_cast<DataType>(value.integer);
    return value.kind == DFLOW_ATTR_DTYPE;
  }

  template <typename T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  static bool Read(const dflow_attr_value& value, T& result) {
    return value.kind == DFLOW_ATTR_INT && !__builtin_add_overflow(value.integer, 0, &result);
  }

  template <typename T, std::enable_if_t<std::is_floating_point_v<T>, int> = 0>
  static bool Read(const dflow_attr_value& value, T& result) {
    const double real = value.kind == DFLOW_ATTR_INT ? static_cast<double>(value.integer) : value.real;
    if (__builtin_isfinite(real) && __builtin_fabs(real) > std::numeric_limits<T>::max()) return false;
    result = static_cast<T>(real);
    return value.kind == DFLOW_ATTR_INT || value.kind == DFLOW_ATTR_FLOAT;
  }

  template <typename T>
  static bool Read(const dflow_attr_value& value, std::vector<T>& result) {
    if (value.kind != DFLOW_ATTR_LIST) return false;
    for (uint64_t index = 0; index < value.size; ++index) {
      T item{};
      if (!Read(value.items[index], item)) return false;
      result.push_back(std::move(item));
    }
    return true;
  }

  const dflow_attr_value* value_;
};

}  // namespace dflow

#endif  // FLOW_FUNC_DFLOW_ATTR_VALUE_H_
