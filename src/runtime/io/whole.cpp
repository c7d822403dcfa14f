#include "runtime/io/whole.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "runtime/gradient/gradient.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/autograd.h"

namespace warmfuse::checkpoints {
namespace {

using exec::ranks::Group;
using runtime::Shard;
using runtime::Spread;

/// What a rank tells the others of one of its parts.
struct Listing {
  DType dtype = DType::Float32;
  Shape shape = {};
  std::int64_t axis = 0;  ///< Along which the group has cut it.
};
/// By name, and then by rank in the group.
using Listings = std::map<std::string, std::map<int, Listing>>;

Listings gather_listings(const Group& group, const Call& call, const std::map<std::string, Listing>& own) {
  static_assert(std::is_trivially_copyable_v<Listing>);
  Entries entries;
  for (const auto& [name, listing] : own) entries[name].assign(reinterpret_cast<const char*>(&listing), sizeof listing);
  const std::vector<Entries> all = gather_entries(group, call.signature, entries);
  Listings listings;
  for (int rank = 0; rank < group.size(); ++rank) {
    for (const auto& [name, bytes] : all[rank]) std::memcpy(&listings[name][rank], bytes.data(), sizeof(Listing));
  }
  return listings;
}

std::int64_t cut_axis(const Spread* spread, const Group& group) {
  if (spread == nullptr) return -1;
  const auto shard = std::ranges::find(spread->shards, group.id, &Shard::group);
  return shard == spread->shards.end() ? -1 : shard->axis;
}

/// Shards that are single numbers make a vector.
Shape shard_shape(const Tensor& shard) { return shard.dim() == 0 ? Shape{1} : shard.shape(); }

void check_joins(const std::string& name, const std::map<int, Listing>& holders) {
  const Listing& first = holders.begin()->second;
  for (const auto& [rank, other] : holders) {
    if (other.dtype == first.dtype && other.axis == first.axis &&
        other.shape.with(other.axis, 0) == first.shape.with(first.axis, 0)) {
      continue;
    }
    fail("the shards {}{} and {}{} of \"{}\" do not join along dimension {}; give mark_sharded the right one",
         first.dtype, first.shape, other.dtype, other.shape, name, first.axis);
  }
}

void add_group(Groups& groups, int id) {
  const Group* const group = &exec::ranks::group(id);
  if (std::ranges::count(groups, group) == 0) groups.push_back(group);
}

/// A model that was made whole has room on each rank, and a load makes it whole again.
bool loads_by_stage(const Spread& spread) { return spread.division && spread.is_made_sharded; }

Groups holding_groups(const NamedTensors& tensors, bool with_optimizer, bool with_all_pipelines) {
  Groups groups = shard_groups(tensors);
  for (const auto& [name, tensor] : tensors) {
    if (const runtime::Portioned* const held = runtime::portioned(tensor)) add_group(groups, held->how.group);
    if (const int group = runtime::update_portioning(tensor).group; group != 0 && with_optimizer)
      add_group(groups, group);
  }
  for (const auto& [name, tensor] : tensors) {
    const Spread* const spread = runtime::find_spread(*tensor.impl());
    if (spread != nullptr && spread->division && (with_all_pipelines || loads_by_stage(*spread)))
      add_group(groups, spread->division->group);
  }
  return groups;
}

}  // namespace

Groups shard_groups(const NamedTensors& tensors) {
  Groups groups;
  for (const auto& [name, tensor] : tensors) {
    const Spread* const spread = runtime::find_spread(*tensor.impl());
    if (spread == nullptr) continue;
    for (const Shard& shard : spread->shards) add_group(groups, shard.group);
  }
  std::ranges::reverse(groups);
  return groups;
}

Groups saving_groups(const NamedTensors& tensors) { return holding_groups(tensors, true, true); }

Groups loading_groups(const NamedTensors& tensors, bool with_optimizer) {
  return holding_groups(tensors, with_optimizer, false);
}

bool is_kept_elsewhere(const Tensor& parameter) {
  const Spread* const spread = runtime::find_spread(*parameter.impl());
  return spread != nullptr && spread->currency == runtime::Currency::Stale && loads_by_stage(*spread);
}

Tensor narrow_to_portion(const Tensor& tensor, Box& box) {
  // A view of a portioned tensor is read and written whole.
  if (tensor.impl()->view) return tensor;
  const GradMode guard = no_grad();
  const std::optional<runtime::Portion> portion = runtime::portion_of(tensor);
  if (!portion) return tensor;
  box.start[0] += portion->start;
  box.shape[0] = portion->rows.size(0);
  return portion->rows;
}

Entries merge_entries(const Groups& groups, Entries own, const Call& call) {
  for (const Group* const group : groups) {
    runtime::end_segment(call.cause);  // What is pending may hold collectives, which come first.
    for (Entries& entries : gather_entries(*group, call.signature, std::exchange(own, {}))) own.merge(entries);
  }
  return own;
}

Shards::Shards(const NamedTensors& tensors, const Call& call) {
  for (const Group* const group : shard_groups(tensors)) {
    runtime::end_segment(call.cause);
    std::map<std::string, Listing> own;
    std::map<std::string, Place*> named_places;
    std::unordered_set<const Place*> listed;
    for (const auto& [name, tensor] : tensors) {
      const std::int64_t axis = cut_axis(runtime::find_spread(*tensor.impl()), *group);
      if (axis < 0) continue;
      const Shape shape = shard_shape(tensor);
      Place& place =
          places_.try_emplace(tensor.impl().get(), Place{.whole = shape, .box = Box::all_of(shape)}).first->second;
      if (!listed.insert(&place).second) continue;  // It is tied.
      own[name] = {.dtype = tensor.dtype(), .shape = place.whole, .axis = axis};
      named_places[name] = &place;
    }
    const Listings listings = gather_listings(*group, call, own);
    for (const auto& [name, place] : named_places) {
      check_joins(name, listings.at(name));
      const std::int64_t axis = own.at(name).axis;
      const std::int64_t finer_shards = std::exchange(place->count, 0);
      place->whole[axis] = 0;
      for (const auto& [rank, listing] : listings.at(name)) {
        if (rank == group->rank) {
          place->box.start[axis] += place->whole[axis];
          place->index += place->count;
        }
        place->whole[axis] += listing.shape[axis];
        place->count += finer_shards;
      }
    }
  }
}

const Place* Shards::place_of(const Tensor& parameter) const {
  const auto found = places_.find(parameter.impl().get());
  return found == places_.end() ? nullptr : &found->second;
}

}  // namespace warmfuse::checkpoints
