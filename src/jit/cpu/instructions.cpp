#include "jit/cpu/instructions.h"

#include <algorithm>

namespace warmfuse::exec::cpu {

Place Context::place_of(const ir::Layout& layout) const {
  if (layout.base == ir::no_id) return {};  // The instruction's own memory.
  const std::int64_t offset = layout.offset * size_of(program[layout.base].dtype);
  if (chain_slots == nullptr) return places[layout.base] + offset;
  const auto index = std::ranges::find(*chain_slots, layout.base) - chain_slots->begin();
  if (index == std::ssize(*chain_slots)) chain_slots->push_back(layout.base);
  return {.slot = zero_slot + 1 + static_cast<int>(index), .offset = offset};
}

}  // namespace warmfuse::exec::cpu
