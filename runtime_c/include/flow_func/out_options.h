// How an output is sent.
#ifndef FLOW_FUNC_OUT_OPTIONS_H_
#define FLOW_FUNC_OUT_OPTIONS_H_

#include <flow_func/balance_config.h>

#include <optional>

namespace dflow {

class OutOptions {
 public:
  OutOptions() = default;
  OutOptions(BalanceConfig balance)
      : balance_(std::move(balance)) {}  // NOLINT: a configuration is the usual option

  BalanceConfig* MutableBalanceConfig() { return balance_ ? &*balance_ : &balance_.emplace(); }
  // NULL if there is none.
  const BalanceConfig* GetBalanceConfig() const { return balance_ ? &*balance_ : nullptr; }

 private:
  std::optional<BalanceConfig> balance_;
};

}  // namespace dflow

#endif  // FLOW_FUNC_OUT_OPTIONS_H_
