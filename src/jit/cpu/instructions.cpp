#include "jit/cpu/instructions.h"

#include "jit/cpu/chain_scope.h"

namespace warmfuse::exec::cpu {

Place Context::place_of(const ir::Layout& layout) const {
  if (layout.base == ir::no_id) return {};  // The instruction's own memory.
  return (chain != nullptr ? chain->place_of(layout.base) : places[layout.base]) +
         layout.offset * size_of(program[layout.base].dtype);
}

bool Context::may_be_far(const ir::Layout& layout) const {
  return layout.base != ir::no_id && !is_virtual(program[layout.base]) &&
         (chain == nullptr || !chain->is_recent(layout.base));
}

}  // namespace warmfuse::exec::cpu
