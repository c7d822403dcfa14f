// A large tensor that is added to at a few indices keeps its memory, and that shows in nothing but the time.

#include "modes.h"
#include "runtime/record/recorder.h"

namespace warmfuse::test {
namespace {

class ScatterInPlaceOnCpu : public EachMode {
 protected:
  const std::byte* address() const { return table.impl()->storage->array.data(); }
  auto add_at() const {
    return function([this](const Tensor& index) { return table.index_add_(0, index, ones({1, 256})).sum(); });
  }

  const Tensor table = ones({128, 256}) * 2;
  const double total = 2 * 128 * 256;
};
INSTANTIATE_TEST_SUITE_P(, ScatterInPlaceOnCpu, all_modes(), ::testing::PrintToStringParamName());

TEST_P(ScatterInPlaceOnCpu, KeepsTheMemory) {
  const auto f = add_at();
  const std::byte* const before = address();
  for (const int call : {1, 2, 3}) {
    expect_values(f(tensor({call})), {total + 256 * call});
    EXPECT_EQ(address(), before);
  }
  expect_values(table.select(1, 7).slice(0, 0, 5), {2, 3, 3, 3, 2});
}

TEST_P(ScatterInPlaceOnCpu, LeavesCopiesAndSavedValuesAsTheyWere) {
  const auto f = add_at();
  for (const int call : {0, 1, 2}) {
    const Tensor copy = table.clone();
    const Tensor weight = leaf(1);
    const Tensor loss = (weight * table).sum();
    f(tensor({5}));
    loss.backward();
    expect_values(copy.sum(), {total + 256 * call});
    expect_values(weight.grad(), {total + 256 * call});
  }
}

TEST_P(ScatterInPlaceOnCpu, ReadsItsOwnOldRows) {
  const Tensor rows = table.slice(0, 0, 2);
  const auto f = function([&](const Tensor& index) {
    Tensor before = table.clone();
    table.index_add_(0, index, rows);
    return before;
  });
  expect_values(f(tensor({1, 0})).select(1, 0).slice(0, 0, 3), {2, 2, 2});
  expect_values(f(tensor({1, 2})).select(1, 0).slice(0, 0, 3), {4, 4, 2});
  expect_values(table.select(1, 0).slice(0, 0, 3), {4, 8, 6});
}

TEST_P(ScatterInPlaceOnCpu, ABadIndexChangesNothing) {
  const auto f = function([&](const Tensor& index) { return table.index_add_(0, index, ones({2, 256})).sum(); });
  f(tensor({0, 1}));
  EXPECT_THROW(f(tensor({0, 128})), Error);
  expect_values(table.sum(), {total + 512});
}

}  // namespace
}  // namespace warmfuse::test
