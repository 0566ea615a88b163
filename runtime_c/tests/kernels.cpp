// A kernel in the form that the compiler writes. It gives the sum of the first n numbers, by way of a large
// array that threads share. Its fused kernel stands for itself and two more nodes, and gives minus that sum.
#include <dflow/kernel.h>

namespace {

using namespace dflow::kernel;

template <bool kIsFused>
bool Run(const Frame& frame) {
  if (!frame.Has(0, DFLOW_INT64, 0)) return frame.Reject(0, "n", "int64[]");
  const int64_t n = *frame.Data<int64_t>(0);
  if (n < 0 || (kIsFused && n == 3)) return frame.Fail(DFLOW_E_UDF_FAILED, Text() << "not " << n);
  Block numbers_block, total_block;
  if (!frame.Allocate(numbers_block, DFLOW_INT64, {n}) || !frame.AllocateScalar(total_block, DFLOW_INT64))
    return false;
  int64_t* numbers = numbers_block.Data<int64_t>();
  frame.Split(n, 16, kPieceWork / 100, [=](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) numbers[at] = kIsFused ? -at : at;
  });
  Sum<int64_t, int64_t> total;
  total.Add(numbers, n, 0);
  total_block.Fill(total.Result());
  return frame.Send(total_block);
}

constexpr dflow_proc kProcs[] = {
    {"__call__", Call<Run<false>, false>, nullptr, false},
    {"fused", Call<Run<true>, true>, nullptr, false},
};
constexpr dflow_factory kFactory = Factory("Triangle", kProcs);

}  // namespace

DFLOW_EXPORT_KERNEL(kFactory)
