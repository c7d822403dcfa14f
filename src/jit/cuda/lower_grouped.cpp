#include <algorithm>

#include "codegen/cuda/grouped_kernel.h"
#include "ir/grouped_matmul.h"
#include "jit/cuda/lowering.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cuda {

void lower_grouped(Lowering& lowering, ir::Id id) {
  using codegen::cuda::grouped_tile;
  const ir::IdList& operands = lowering.program[id].inputs;
  const ir::GroupedSizes sizes = ir::GroupedSizes::of(lowering.program, operands);
  const codegen::Placement& placement = lowering.schedule.placement;
  const Shape& a = placement.layout(operands[0]).strides;
  const Shape& b = placement.layout(operands[1]).strides;

  // By rows, each group and the rows in none may end with a partial tile. The blocks that are left over do nothing.
  const std::int64_t bands = divide_up(sizes.rows, grouped_tile);
  const std::int64_t down = sizes.by_rows ? std::min(bands + sizes.groups, sizes.rows) : bands * sizes.groups;
  const std::int64_t across = divide_up(sizes.columns, grouped_tile);
  const std::int64_t tiles = sizes.batch.numel() * down * across;

  Words words;
  words.add(lowering.place_of({.base = id}));
  for (const ir::Id operand : operands) words.add(lowering.place_of(placement.layout(operand)));
  words.add(sizes.by_rows ? 1 : 0).add(sizes.groups).add(sizes.rows).add(sizes.columns).add(sizes.depth);
  words.add(across).add(down).add(tiles);
  words.add(a[a.size() - 2]).add(a.back()).add(sizes.by_rows ? b[b.size() - 3] : 0).add(b[b.size() - 2]).add(b.back());
  for (int i = 0; i < codegen::cuda::grouped_batch_rank; ++i) {
    const int axis = sizes.batch.size() - 1 - i;
    words.add(axis < 0 ? 1 : sizes.batch[axis]).add(axis < 0 ? 0 : a[axis]).add(axis < 0 ? 0 : b[axis]);
  }
  const std::int64_t blocks = std::min<std::int64_t>(tiles, 32 * lowering.gpu.properties.multiprocessors);
  lowering.launch(codegen::cuda::GroupedSpec{lowering.program[operands[0]].dtype},
                  {.blocks = blocks, .threads = codegen::cuda::grouped_threads}, words);
}

}  // namespace warmfuse::exec::cuda
