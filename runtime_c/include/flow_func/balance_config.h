// Where the outputs of a scatter or gather node lie in a grid of work.
//
// A position gives a message its data_label, which joins go by. With the weights and the affinity it gives
// the route_label, which picks the replica of the next node, so that each gets about the same weight.
#ifndef FLOW_FUNC_BALANCE_CONFIG_H_
#define FLOW_FUNC_BALANCE_CONFIG_H_

#include <flow_func/detail/base.h>

#include <utility>
#include <vector>

namespace dflow {

// What stays on one replica. A scatter node allows only kNone, and a gather node needs one of the others.
enum class AffinityPolicy : int32_t {
  kNone = DFLOW_AFFINITY_NONE,
  kRow = DFLOW_AFFINITY_ROW,
  kColumn = DFLOW_AFFINITY_COLUMN,
};

struct BalanceWeight {
  int32_t rows = 1;
  int32_t columns = 1;
  std::vector<int32_t> matrix = {};  // row by row; empty for all 1
};

class BalanceConfig {
 public:
  // Row and column.
  using Position = std::pair<int32_t, int32_t>;

  void SetAffinityPolicy(AffinityPolicy policy) { policy_ = policy; }
  void SetBalanceWeight(BalanceWeight weight) { weight_ = std::move(weight); }
  // One for each message that is sent with this configuration.
  void SetDataPos(std::vector<Position> positions) { positions_ = std::move(positions); }

  AffinityPolicy GetAffinityPolicy() const { return policy_; }
  const BalanceWeight& GetBalanceWeight() const { return weight_; }
  const std::vector<Position>& GetDataPos() const { return positions_; }

 private:
  AffinityPolicy policy_ = AffinityPolicy::kNone;
  BalanceWeight weight_;
  std::vector<Position> positions_;
};

}  // namespace dflow

#endif  // FLOW_FUNC_BALANCE_CONFIG_H_
