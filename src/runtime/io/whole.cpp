#include "runtime/io/whole.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "runtime/record/recorder.h"
#include "support/error.h"
#include "support/text.h"
#include "warmfuse/ops.h"

namespace warmfuse::checkpoints {
namespace {

using exec::ranks::Group;
using runtime::Shard;
using runtime::Spread;

// A rank that calls alone meets another in something else, and the job ends with both signatures.
constexpr const char* saving = "save_checkpoint (every rank must call it for a tensor-parallel or pipelined model)";
constexpr const char* loading = "load_checkpoint (every rank must call it for a tensor-parallel model)";

/// What a rank tells the others of one of its parts.
struct Listing {
  DType dtype = DType::Float32;
  Shape shape = {};
  std::int64_t axis = -1;  ///< Along which the group has cut it, if it has.
};
/// By name, and then by rank in the group.
using Listings = std::map<std::string, std::map<int, Listing>>;

Listings gather_listings(const Group& group, const char* signature, const std::map<std::string, Listing>& own) {
  static_assert(std::is_trivially_copyable_v<Listing>);
  Entries entries;
  for (const auto& [name, listing] : own) entries[name].assign(reinterpret_cast<const char*>(&listing), sizeof listing);
  const std::vector<Entries> all = gather_entries(group, signature, entries);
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

/// The tensor of one rank, on the CPU of all.
Tensor from_rank(const Group& group, int rank, const Listing& listing, const Tensor& own) {
  std::vector<std::byte> bytes(listing.shape.numel() * size_of(listing.dtype));
  if (rank == group.rank) own.read(listing.dtype, bytes);
  exec::ranks::exchange_bytes({.group = &group, .op = ir::Op::FromRoot, .peer = rank, .signature = saving}, bytes);
  return from_bytes(bytes, listing.shape, listing.dtype);
}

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

void join_over(Parts& parts, const Group& group, bool keep) {
  std::map<std::string, Listing> own;
  for (const auto& [name, part] : parts) {
    const std::int64_t axis = cut_axis(part.spread, group);
    own[name] = {.dtype = part.value.dtype(),
                 .shape = axis < 0 ? part.value.shape() : shard_shape(part.value),
                 .axis = axis >= 0 && part.per_shard ? 0 : axis};
  }
  for (const auto& [name, holders] : gather_listings(group, saving, own)) {
    const auto& [first_rank, first] = *holders.begin();
    if (first.axis < 0 && std::ssize(holders) == group.size()) continue;
    Part& part = parts[name];
    Tensors pieces;
    if (first.axis < 0) {
      pieces.push_back(from_rank(group, first_rank, first, part.value));
    } else {
      check_joins(name, holders);
      for (const auto& [rank, listing] : holders) pieces.push_back(from_rank(group, rank, listing, part.value));
    }
    if (!keep) continue;
    const auto is_as_first = [&](const Tensor& piece) {
      return piece.numel() == 1 && piece.item<double>() == pieces[0].item<double>();
    };
    if (part.per_shard && std::ranges::all_of(pieces, is_as_first)) {
      part.value = pieces[0].reshape({});
    } else {
      part.value = pieces.size() == 1 ? pieces[0] : cat(pieces, first.axis);
    }
  }
}

void add_group(Groups& groups, int id) {
  const Group* const group = &exec::ranks::group(id);
  if (std::ranges::count(groups, group) == 0) groups.push_back(group);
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

Groups cut_groups(const NamedTensors& tensors) {
  Groups groups = shard_groups(tensors);
  for (const auto& [name, tensor] : tensors) {
    const Spread* const spread = runtime::find_spread(*tensor.impl());
    if (spread != nullptr && spread->division) add_group(groups, spread->division->group);
  }
  return groups;
}

Entries merge_entries(const Groups& groups, Entries own) {
  for (const Group* const group : groups) {
    runtime::end_segment("it calls save_checkpoint");  // What is pending may hold collectives, which come first.
    for (Entries& entries : gather_entries(*group, saving, std::exchange(own, {}))) own.merge(entries);
  }
  return own;
}

NamedTensors make_whole(Parts parts, const Groups& groups, bool keep) {
  const DeviceScope on_cpu(Device::cpu());
  // Of the stages that train a parameter, the first speaks for it.
  std::erase_if(parts, [](const Parts::value_type& named) {
    const Spread* const spread = named.second.spread;
    return spread != nullptr && spread->division &&
           *spread->stages.begin() != exec::ranks::group(spread->division->group).rank;
  });
  for (const Group* const group : groups) join_over(parts, *group, keep || group != groups.back());
  NamedTensors whole;
  if (!keep) return whole;
  for (const auto& [name, part] : parts) whole.emplace_back(name, part.value);
  return whole;
}

Shards::Shards(const NamedTensors& tensors) {
  for (const Group* const group : shard_groups(tensors)) {
    runtime::end_segment("it calls load_checkpoint");
    std::map<std::string, Listing> own;
    std::map<std::string, Place*> named_places;
    std::unordered_set<const Place*> listed;
    for (const auto& [name, tensor] : tensors) {
      const std::int64_t axis = cut_axis(runtime::find_spread(*tensor.impl()), *group);
      if (axis < 0) continue;
      const Shape shape = shard_shape(tensor);
      Place& place =
          places_.try_emplace(tensor.impl().get(), Place{.whole = shape, .start = Shape::filled(shape.size(), 0)})
              .first->second;
      if (!listed.insert(&place).second) continue;  // It is tied.
      own[name] = {.dtype = tensor.dtype(), .shape = place.whole, .axis = axis};
      named_places[name] = &place;
    }
    const Listings listings = gather_listings(*group, loading, own);
    for (const auto& [name, place] : named_places) {
      const std::int64_t axis = own.at(name).axis;
      const std::int64_t finer_shards = std::exchange(place->count, 0);
      place->whole[axis] = 0;
      for (const auto& [rank, listing] : listings.at(name)) {
        if (rank == group->rank) {
          place->start[axis] += place->whole[axis];
          place->index += place->count;
        }
        place->whole[axis] += listing.shape[axis];
        place->count += finer_shards;
      }
    }
  }
}

Tensor Shards::part_of(const Tensor& parameter, const std::string& name, const Tensor& saved, bool may_be_part) const {
  const auto found = places_.find(parameter.impl().get());
  if (found == places_.end() || (may_be_part && saved.shape() == parameter.shape())) return saved;
  const Place& place = found->second;
  if (saved.shape() != place.whole)
    fail("\"{}\" is {}, and the ranks' shards together are {}", excerpt(name), saved.shape(), place.whole);
  const Shape own = shard_shape(parameter);
  return runtime::record([&] {
    Tensor part = saved;
    for (int axis = 0; axis < own.size(); ++axis)
      part = part.slice(axis, place.start[axis], place.start[axis] + own[axis]);
    return part.reshape(parameter.shape()).clone();
  });
}

Tensor Shards::number_of(const Tensor& parameter, const Tensor& saved) const {
  const auto found = places_.find(parameter.impl().get());
  if (saved.dim() != 1 || saved.numel() == 0) return saved;
  // In another cut, the shards' numbers mean nothing; the greatest is that of the whole.
  return found != places_.end() && found->second.count == saved.numel() ? saved[found->second.index] : amax(saved);
}

}  // namespace warmfuse::checkpoints
