#include "runtime/record/modes.h"

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

TEST(Modes, AScopeSetsAllAndPutsAllBack) {
  const GradMode off(false);
  const Autocast mixed;
  const OracleScope oracle;
  {
    const runtime::ModeScope plain({.origin = {.role = ir::Role::Optimizer}});
    EXPECT_TRUE(is_grad_enabled());
    EXPECT_FALSE(is_autocast_enabled());
    EXPECT_FALSE(OracleScope::active());
    EXPECT_EQ(runtime::modes().origin.role, ir::Role::Optimizer);
  }
  EXPECT_FALSE(is_grad_enabled());
  EXPECT_TRUE(is_autocast_enabled());
  EXPECT_TRUE(OracleScope::active());
  EXPECT_EQ(runtime::modes().origin.role, ir::Role::Forward);
}

TEST(Modes, ACaptureIsReplayedOnlyInItsOwn) {
  const auto twice = jit([](const Tensor& x) { return x + x; }, {.capture = Capture::Once});
  const Tensor x = ones({2});
  const auto call_in_each = [&] {
    for (const runtime::Modes& modes : {runtime::Modes{},
                                        {.grad = false},
                                        {.origin = {.role = ir::Role::Backward}},
                                        {.autocast = DType::BFloat16},
                                        {.autocast = DType::Float16}}) {
      const runtime::ModeScope scope(modes);
      expect_values(twice(x), {2, 2});
    }
    by_oracle(twice, x);
  };
  call_in_each();
  EXPECT_EQ(twice.stats().replays, 0);
  call_in_each();
  EXPECT_EQ(twice.stats().replays, 6);
}

}  // namespace
}  // namespace warmfuse::test
