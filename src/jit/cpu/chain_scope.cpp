#include "jit/cpu/chain_scope.h"

#include <algorithm>
#include <utility>

namespace warmfuse::exec::cpu {

Place ChainScope::place_of(ir::Id buffer) {
  const auto [entry, is_new] = indices_.try_emplace(buffer, static_cast<int>(buffers_.size()));
  if (is_new) buffers_.push_back({.id = buffer, .first_stage = stage_, .last_stage = stage_});
  in_stage_.push_back(entry->second);
  return {.slot = first_buffer_slot + entry->second};
}

bool ChainScope::is_recent(ir::Id buffer) const {
  constexpr int recent_stages = 6;
  const auto found = indices_.find(buffer);
  return found != indices_.end() && buffers_[found->second].first_stage < stage_ &&
         buffers_[found->second].last_stage + recent_stages >= stage_;
}

Place ChainScope::share(std::int64_t bytes) {
  return {.slot = shared_slot, .offset = std::exchange(shared_bytes_, shared_bytes_ + bytes)};
}

Place ChainScope::pack(Weight weight) {
  const auto same = std::ranges::find_if(weights_, [&](const Weight& other) {
    return other.layout.base == weight.layout.base && other.layout.offset == weight.layout.offset &&
           other.layout.strides == weight.layout.strides && other.depth == weight.depth &&
           other.columns == weight.columns;
  });
  if (same != weights_.end()) return same->panels;
  weight.panels = share(weight.packer.bytes(weight.depth, weight.columns));
  return weights_.emplace_back(std::move(weight)).panels;
}

void ChainScope::end_stage() {
  for (const int index : std::exchange(in_stage_, {})) buffers_[index].last_stage = stage_;
  ++stage_;
}

}  // namespace warmfuse::exec::cpu
