#include "jit/cpu/instructions.h"

#include "jit/cpu/amx_trial.h"
#include "jit/cpu/chain_scope.h"

namespace warmfuse::exec::cpu {

MatmulEngine Context::engine_of(const ir::Node& product) const {
  const ir::Node& a = program[product.inputs[0]];
  const Shape& shape = product.shape;
  const bool on_amx =
      amx_is_ready() && MatmulEngine::suits_amx(a.dtype, shape[shape.size() - 2], shape.back(), a.shape.back());
  return on_amx ? MatmulEngine::on_amx(a.dtype, precision) : engine_for(a.dtype);
}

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
