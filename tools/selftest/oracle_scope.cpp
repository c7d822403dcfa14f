#include "tools/selftest/oracle_scope.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "ir/layout.h"
#include "passes/passes.h"
#include "runtime/record/modes.h"
#include "runtime/run/oracle.h"
#include "support/error.h"

namespace warmfuse::tools {
namespace {

class Interpreter final : public exec::Executable {
 public:
  explicit Interpreter(ir::Program live) : live_(std::move(live)), inputs_(inputs_of(live_)) {}

  exec::RunNumber run(std::span<exec::Address> frame, std::span<const Bits> scalars,
                      const exec::RunContext& /*context*/) const override {
    const std::span<exec::Address> inputs = frame.subspan(exec::first_input_slot, inputs_.size());
    const ir::PerNode<ir::Elements> values = runtime::values_by_oracle(live_, inputs, scalars);
    const auto write = [&](ir::Id id, exec::Address to) {
      const auto size = static_cast<std::size_t>(size_of(live_[id].dtype));
      for (std::size_t i = 0; i < values[id].size(); ++i)
        std::memcpy(exec::pointer_to<std::byte>(to) + i * size, &values[id][i], size);
    };
    const std::span<exec::Address> results = frame.subspan(exec::first_input_slot + inputs_.size());
    for (std::size_t i = 0; i < live_.outputs.size(); ++i) write(live_.outputs[i], results[i]);
    for (const auto& [target, value] : live_.updates)
      write(value, inputs[std::ranges::lower_bound(inputs_, target) - inputs_.begin()]);
    return 0;
  }

  void execute(exec::Frame /*frame*/, const exec::RunContext& /*context*/) const override {
    fail("oracle: it runs only whole programs");
  }

 private:
  ir::Program live_;
  std::vector<ir::Id> inputs_;
};

exec::Core interpreting_core(const ir::Program& program) {
  exec::Built built{.executable = std::make_unique<Interpreter>(passes::eliminate_dead_code(program)), .report = {}};
  for (const ir::Id output : program.outputs) {
    const ir::Node& node = program[output];
    built.outputs.push_back({.index = static_cast<int>(built.outputs.size()),
                             .dtype = node.dtype,
                             .shape = node.shape,
                             .strides = ir::dense_strides(node.shape)});
    built.result_bytes.push_back(node.shape.numel() * size_of(node.dtype));
  }
  return exec::Core(std::move(built));
}

}  // namespace

OracleScope::OracleScope() : outer_(std::exchange(runtime::thread_modes.core_maker, interpreting_core)) {}

OracleScope::~OracleScope() { runtime::thread_modes.core_maker = outer_; }

bool OracleScope::active() { return runtime::thread_modes.core_maker == interpreting_core; }

}  // namespace warmfuse::tools
