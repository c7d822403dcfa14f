// `warmfuse selftest`, as it is and over back ends with a planted fault.

#include <gmock/gmock.h>

#include "command.h"
#include "runtime/record/modes.h"
#include "tools/commands.h"

namespace warmfuse::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

class Selftest : public Command {
 protected:
  Selftest() : Command("warmfuse") {}

  static std::string failing_report(runtime::CoreMaker faulty) {
    const runtime::ModeScope scope({.core_maker = faulty});
    ::testing::internal::CaptureStdout();
    const bool passed = tools::selftest(Device::cpu());
    std::string report = ::testing::internal::GetCapturedStdout();
    EXPECT_FALSE(passed) << report;
    return report;
  }
};

TEST_F(Selftest, PassesOnTheCpuAndDescribesTheMachine) {
  EXPECT_THAT(run("selftest --device cpu"),
              AllOf(HasSubstr("\nprocessor "), ContainsRegex("\ntraining +a transformer +ok "), HasSubstr("\n0 of "),
                    Not(HasSubstr("FAILED"))));
}

TEST_F(Selftest, NamesADeviceThatItCannotUse) {
  EXPECT_THAT(run("selftest --device gpu", 1), HasSubstr("'gpu' is not cpu, cuda or cuda:N"));
  environment = "CUDA_VISIBLE_DEVICES=";
  EXPECT_THAT(run("selftest --device cuda", 1), AllOf(HasSubstr("\nprocessor "), HasSubstr("cannot use cuda:0")));
}

TEST_F(Selftest, FindsAnOpThatIsCompiledWrongly) {
  const std::string report = failing_report([](const ir::Program& program) {
    ir::Program wrong = program;
    for (ir::Node& node : wrong.nodes) node.op = node.op == ir::Op::Sin ? ir::Op::Tanh : node.op;
    return exec::Core(std::move(wrong), 0, Device::cpu());
  });
  EXPECT_THAT(report,
              AllOf(ContainsRegex("elementwise, float32 +FAILED  sin, f32.7, 67.: element 0 is .*the oracle gives"),
                    ContainsRegex("matmuls +ok"), HasSubstr("bug report")));
}

/// From its fourth run on it keeps that run's scalars, as a graph would that had captured them.
class FrozenScalars final : public exec::Executable {
 public:
  explicit FrozenScalars(const ir::Program& program) : core(program, 0, Device::cpu()) {}

  exec::RunNumber run(std::span<exec::Address> frame, std::span<const Bits> scalars,
                      const exec::RunContext& /*context*/) const override {
    if (++runs_ <= 4) scalars_.assign(scalars.begin(), scalars.end());
    return core.run(frame, scalars_);
  }
  void execute(exec::Frame /*frame*/, const exec::RunContext& /*context*/) const override { ADD_FAILURE(); }

  exec::Core core;

 private:
  mutable int runs_ = 0;
  mutable std::vector<Bits> scalars_;
};

TEST_F(Selftest, FindsAReplayThatRepeatsItsDropoutMask) {
  const std::string report = failing_report([](const ir::Program& program) {
    auto frozen = std::make_unique<FrozenScalars>(program);
    const exec::Core& core = frozen->core;
    return exec::Core({.executable = std::move(frozen),
                       .report = {},
                       .result_bytes = core.result_bytes(),
                       .outputs = core.outputs()});
  });
  EXPECT_THAT(report,
              AllOf(ContainsRegex("replays of a step +FAILED  the loss of step [5-9]"), ContainsRegex("matmuls +ok")));
}

}  // namespace
}  // namespace warmfuse::test
