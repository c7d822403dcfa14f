// This file is compiled with line numbers.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

TEST(SourceLine, AMissNamesTheLineAndTheModule) {
  nn::Sequential model;
  model.emplace_back<nn::Dropout>(0.5);
  model.eval();
  int line = 0;
  const auto f = jit([&](const Tensor& x, bool smooth) {
    Tensor y = sin(x * 3);
    y = (line = __LINE__, smooth ? tanh(y) : exp(y));
    return cos(model(y));
  });
  const Tensor x = ones({7, 131});
  f(x, false);
  f(x, true);
  EXPECT_EQ(f.stats().last_miss,
            fmt::format("an op at source_line_test.cpp:{} was exp f32[7, 131], is now tanh f32[7, 131]", line));
  model.train();
  f(x, false);
  EXPECT_THAT(f.stats().last_miss,
              ::testing::StartsWith(fmt::format("an op in 0 at source_line_test.cpp:{} was", line + 1)));
}

}  // namespace
}  // namespace warmfuse::test
