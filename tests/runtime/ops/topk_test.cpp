// Of a long line, only as much is sorted as is read.

#include <limits>

#include "modes.h"

namespace warmfuse::test {
namespace {

/// With many ties, and a few NaNs.
Tensor tied_values(const Shape& shape) {
  const Tensor x = randint(30, shape).to(DType::Float32);
  return where(lt(rand(shape), 0.01), std::numeric_limits<float>::quiet_NaN(), x);
}

TEST(TopKOnCpu, IsTheStartOfAStableSort) {
  const Tensor x = tied_values({90, 400});
  for (const std::int64_t dim : {0, 1}) {
    for (const bool largest : {false, true}) {
      const Tensor order = argsort(x, dim, largest);
      for (const std::int64_t k : {1, 11, 50, 89})
        EXPECT_TRUE(equal(topk(x, k, dim, largest).indices, order.slice(dim, 0, k))) << dim << ' ' << k;
    }
  }
}

TEST(TopKOnCpu, EachReaderOfOneSortGetsItsPart) {
  const Tensor x = tied_values({3, 400});
  const std::vector<Tensor (*)(const Tensor&)> readers = {
      [](const Tensor& order) { return order.slice(1, 20, 30); },
      [](const Tensor& order) { return order.slice(1, 0, 400, 50); },
      [](const Tensor& order) { return order.slice(0, 0, 1); },
      [](const Tensor& order) { return flip(order, {1}).slice(1, 0, 2); },
  };
  for (const auto read : readers) {
    const auto f = [&](const Tensor& v) {
      const Tensor order = argsort(v, 1);
      return cat({order.slice(1, 0, 2).flatten(), read(order).flatten()});
    };
    EXPECT_TRUE(equal(jit(f)(x), f(x)));
  }
}

}  // namespace
}  // namespace warmfuse::test
