#include "runtime/io/contents.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <functional>

#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/ops.h"
#include "warmfuse/placement.h"

namespace warmfuse::checkpoints {
namespace {

using runtime::Array;
using safetensors::array_in;
using safetensors::passing_memory;
using safetensors::window_of;

/// Of the stages that train a parameter, the first speaks for it.
bool is_left_to_another_stage(const Parts::value_type& named) {
  const Tensor& parameter = named.second.parameter;
  const runtime::Spread* const spread = parameter.defined() ? runtime::find_spread(*parameter.impl()) : nullptr;
  return spread != nullptr && spread->division &&
         *spread->stages.begin() != exec::ranks::group(spread->division->group).rank;
}

/// Turns each sharded parameter's `per_shard` numbers into one number, or into a list if they differ.
void join_numbers(Parts& parts, const Shards& shards, const Groups& groups) {
  const auto key = [](const std::string& name, std::int64_t index) { return fmt::format("{} {}", index, name); };
  std::map<std::string, const Place*> places;
  Entries numbers;
  for (const auto& [name, part] : parts) {
    const Place* const place = part.per_shard ? shards.place_of(part.parameter) : nullptr;
    if (place == nullptr) continue;
    places[name] = place;
    std::string& bytes = numbers[key(name, place->index)];
    bytes.resize(size_of(part.value.dtype()));
    part.value.read(part.value.dtype(), std::as_writable_bytes(std::span(bytes)));
  }
  numbers = merge_entries(groups, std::move(numbers));
  const DeviceScope on_cpu(Device::cpu());
  for (const auto& [name, place] : places) {
    std::string all;
    bool differ = false;
    for (std::int64_t index = 0; index < place->count; ++index) {
      const auto number = numbers.find(key(name, index));
      if (number == numbers.end()) continue;
      all += number->second;
      differ = differ || !all.starts_with(number->second);
    }
    Tensor& value = parts.at(name).value;
    if (differ)
      value = from_bytes(std::as_bytes(std::span(all)), {std::ssize(all) / size_of(value.dtype())}, value.dtype());
  }
}

std::span<std::byte> bytes_of(const Array& dense) { return {dense.data(), static_cast<std::size_t>(dense.bytes())}; }

void copy_elements(const Array& to, const Array& from) {
  to.overwrite_elements(from.device.is_cpu() ? from : from.copy_to(Device::cpu()));
}

struct Slab {
  std::size_t entry;
  Box box;
};

std::vector<Slab> slabs_in(const PlannedFile& file) {
  std::vector<Slab> slabs;
  for (std::size_t i = 0; i < file.entries.size(); ++i) {
    for (const Box& box : safetensors::slabs_of(file.entries[i].type->dtype, file.entries[i].shape))
      slabs.push_back({.entry = i, .box = box});
  }
  return slabs;
}

/// Moves one slab of each file to its writer in each round. A member sends only when the writer asks, since a send
/// keeps a copy until it is received.
class Rounds {
 public:
  Rounds(const Team& team, const std::map<std::string, Array>& own) : team_(team), own_(own) {}

  void ask_for(const PlannedFile& file, const Slab& slab) const {
    for (const auto& [member, held] : file.sources[slab.entry]) {
      if (member != team_.own() && !held.within(slab.box).is_empty()) team_.send(member, {});
    }
  }

  void supply(const PlannedFile& file, const Slab& slab) const {
    const safetensors::Entry& entry = file.entries[slab.entry];
    for (const auto& [member, held] : file.sources[slab.entry]) {
      const Box common = held.within(slab.box);
      if (member != team_.own() || common.is_empty()) continue;
      const Array packed = array_in(parcel_, entry.type->dtype, common.shape);
      copy_elements(packed, window_of(own_.at(entry.name), held.start, common));
      team_.receive(file.writer, {});
      team_.send(file.writer, bytes_of(packed));
    }
  }

  std::span<const std::byte> assemble(const PlannedFile& file, const Slab& slab) const {
    const safetensors::Entry& entry = file.entries[slab.entry];
    const Array all = array_in(slab_, entry.type->dtype, slab.box.shape);
    for (const auto& [member, held] : file.sources[slab.entry]) {
      const Box common = held.within(slab.box);
      if (common.is_empty()) continue;
      const Array packed = array_in(parcel_, entry.type->dtype, common.shape);
      if (member != team_.own()) team_.receive(member, bytes_of(packed));
      copy_elements(window_of(all, slab.box.start, common),
                    member == team_.own() ? window_of(own_.at(entry.name), held.start, common) : packed);
    }
    return bytes_of(all);
  }

 private:
  const Team& team_;
  const std::map<std::string, Array>& own_;
  std::shared_ptr<exec::Buffer> slab_ = passing_memory(safetensors::slab_bytes);
  std::shared_ptr<exec::Buffer> parcel_ = passing_memory(safetensors::slab_bytes);
};

}  // namespace

Contents::Contents(Parts parts, const NamedTensors& tensors, const Groups& groups, const Team& team) {
  const Shards shards(tensors, saving);
  std::erase_if(parts, is_left_to_another_stage);
  join_numbers(parts, shards, groups);
  std::map<std::string_view, std::size_t> from_end;
  for (std::size_t i = 0; i < tensors.size(); ++i) from_end[tensors[i].first] = tensors.size() - i;

  static_assert(std::is_trivially_copyable_v<Holding>);
  Entries listed;
  for (const auto& [name, part] : parts) {
    const Shape& shape = part.value.shape();
    Holding holding = {
        .dtype = part.value.dtype(), .whole = shape, .box = Box::all_of(shape), .from_end = from_end[name]};
    if (const Place* const place = part.per_shard ? nullptr : shards.place_of(part.parameter)) {
      holding.whole = place->whole;
      holding.box = place->box;
    }
    Array& array = own_[name] = runtime::array_of("save_checkpoint", narrow_to_portion(part.value, holding.box));
    if (array.shape != holding.box.shape) array.shape = array.strides = {1};  // A shard that is a single number.
    listed[fmt::format("{} {}", team.own(), name)].assign(reinterpret_cast<const char*>(&holding), sizeof holding);
  }
  for (const auto& [key, bytes] : merge_entries(groups, std::move(listed)))
    std::memcpy(&all_[key.substr(key.find(' ') + 1)][std::stoi(key)], bytes.data(), sizeof(Holding));
}

void Contents::detach() {
  for (auto& [name, array] : own_) {
    Array copy = array_in(passing_memory(array.bytes()), array.dtype, array.shape);
    if (array.bytes() > 0) copy_elements(copy, array);
    array = std::move(copy);
  }
}

std::int64_t Contents::bytes() const {
  std::int64_t total = 0;
  for (const auto& [name, holdings] : all_)
    total += holdings.begin()->second.whole.numel() * size_of(holdings.begin()->second.dtype);
  return total;
}

PlannedFile Contents::plan(int writer, std::vector<const std::string*> names, int preferred) const {
  const auto first_of = [&](const std::string* name) -> const Holdings::value_type& {
    const Holdings& holdings = all_.at(*name);
    return holdings.contains(preferred) ? *holdings.find(preferred) : *holdings.begin();
  };
  // Widest elements first, so that each tensor is aligned.
  std::ranges::stable_sort(names, std::greater(), [&](const std::string* name) {
    return std::pair(size_of(first_of(name).second.dtype), first_of(name).second.from_end);
  });
  PlannedFile file = {.writer = writer};
  for (const std::string* const name : names) {
    const auto& [first_member, first] = first_of(name);
    append_entry(file.entries, *name, first.dtype, first.whole);
    std::vector<std::pair<int, Box>>& sources = file.sources.emplace_back();
    sources.emplace_back(first_member, first.box);
    std::int64_t covered = first.box.shape.numel();
    for (const auto& [member, other] : all_.at(*name)) {
      const auto overlaps = [&, &box = other.box](const auto& source) { return !source.second.within(box).is_empty(); };
      if (other.dtype != first.dtype || other.whole != first.whole || std::ranges::any_of(sources, overlaps)) continue;
      if (!other.box.is_empty()) sources.emplace_back(member, other.box);
      covered += other.box.shape.numel();
    }
    if (covered != first.whole.numel())
      fail("the ranks hold only {} of the {} elements of \"{}\"", covered, first.whole.numel(), *name);
  }
  return file;
}

PlannedFile Contents::whole_file(int writer) const {
  std::vector<const std::string*> names;
  names.reserve(all_.size());
  for (const auto& [name, holdings] : all_) names.push_back(&name);
  return plan(writer, std::move(names), writer);
}

std::vector<PlannedFile> Contents::shard_files(int members) const {
  std::vector<std::pair<std::int64_t, const std::string*>> sizes;
  sizes.reserve(all_.size());
  for (const auto& [name, holdings] : all_)
    sizes.emplace_back(holdings.begin()->second.whole.numel() * size_of(holdings.begin()->second.dtype), &name);
  std::ranges::stable_sort(sizes, std::greater(), [](const auto& sized) { return sized.first; });
  // The largest first, each to the least busy of those that hold any of it.
  std::vector<std::int64_t> loads(members);
  std::vector<std::vector<const std::string*>> names(members);
  for (const auto& [size, name] : sizes) {
    const int writer =
        std::ranges::min_element(all_.at(*name), {}, [&](const auto& held) { return loads[held.first]; })->first;
    loads[writer] += size;
    names[writer].push_back(name);
  }
  std::vector<PlannedFile> files;
  files.reserve(members);
  for (int member = 0; member < members; ++member) files.push_back(plan(member, std::move(names[member]), 0));
  return files;
}

void Contents::stream(const Team& team, const std::vector<PlannedFile>& files,
                      FunctionRef<void(std::span<const std::byte>)> write) const {
  std::exception_ptr failure;
  try {
    const Rounds rounds(team, own_);
    std::vector<std::vector<Slab>> slabs;
    slabs.reserve(files.size());
    std::size_t count = 0;
    for (const PlannedFile& file : files) count = std::max(count, slabs.emplace_back(slabs_in(file)).size());
    const auto own =
        static_cast<std::size_t>(std::ranges::find(files, team.own(), &PlannedFile::writer) - files.begin());
    for (std::size_t round = 0; round < count; ++round) {
      const bool writes = own < files.size() && round < slabs[own].size();
      if (writes) rounds.ask_for(files[own], slabs[own][round]);
      for (std::size_t i = 0; i < files.size(); ++i) {
        if (i != own && round < slabs[i].size()) rounds.supply(files[i], slabs[i][round]);
      }
      if (!writes) continue;
      const std::span<const std::byte> bytes = rounds.assemble(files[own], slabs[own][round]);
      try {
        if (!failure) write(bytes);
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
    }
  } catch (const std::exception& error) {
    // The others are waiting for this rank's elements.
    if (team.size() > 1) exec::ranks::end_job(fmt::format("save_checkpoint: {}", error.what()));
    throw;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace warmfuse::checkpoints
