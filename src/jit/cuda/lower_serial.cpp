#include <array>

#include "jit/cuda/lowering.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cuda {

using codegen::cuda::FixedKind;

void lower_serial(Lowering& lowering, ir::Id id) {
  const ir::Node& node = lowering.program[id];
  const std::int64_t count = node.shape.numel();
  const Place result = lowering.place_of({.base = id});
  const Place operand = lowering.place_of(lowering.schedule.placement.layout(node.inputs[0]));
  const auto launch = [&](FixedKind kind, std::int64_t threads, const Words& words) {
    lowering.launch_fixed({kind, lowering.program[node.inputs[0]].dtype},
                          divide_up(threads, codegen::cuda::fixed_threads), words);
  };
  if (node.op == ir::Op::Check) {
    Words words;
    words.add(result).add(operand).add(count).add(error_word_place).add(run_number_place);
    const auto check = node.attrs.as<ir::attr::Check>();
    words.add(check.label).add(static_cast<std::int64_t>(check.kind)).add(check.bound).add(check.exempt);
    return launch(FixedKind::Check, count, words);
  }

  const std::int64_t axis =
      node.op == ir::Op::Cumsum ? node.attrs.as<ir::attr::Axis>().axis : node.attrs.as<ir::attr::Sort>().axis;
  const std::int64_t length = node.shape[axis];
  const std::int64_t stride = node.shape.product(axis + 1, node.shape.size());
  const std::int64_t lines = count / length;
  const auto words_to = [&](Place to) { return Words().add(to).add(operand).add(lines).add(length).add(stride); };
  if (node.op == ir::Op::Cumsum) {
    const bool by_block = stride == 1 && length > 32;
    return launch(by_block ? FixedKind::LongScan : FixedKind::Scan,
                  lines * (by_block ? codegen::cuda::fixed_threads : 1), words_to(result));
  }

  const std::int64_t descending = node.attrs.as<ir::attr::Sort>().descending ? 1 : 0;
  constexpr std::int64_t first_run = 32;
  int merges = 0;
  while (first_run << merges < length) ++merges;
  // The passes go back and forth between two buffers, and the last writes the result.
  const std::array buffers{result, merges == 0 ? Place() : lowering.scratch(count * size_of(DType::Int64))};
  launch(FixedKind::Sort, count, words_to(buffers[merges % 2]).add(descending).add(0).add(first_run));
  for (int merge = 0; merge < merges; ++merge) {
    const int from = (merges - merge) % 2;
    launch(FixedKind::Sort, count,
           words_to(buffers[1 - from]).add(descending).add(buffers[from]).add(first_run << merge));
  }
}

}  // namespace warmfuse::exec::cuda
