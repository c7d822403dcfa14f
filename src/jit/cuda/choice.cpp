#include "jit/cuda/choice.h"

#include <array>
#include <bit>
#include <limits>
#include <unordered_map>

#include "cache/disk_store.h"
#include "codegen/cuda/kernels.h"
#include "jit/kernel_cache.h"
#include "support/settings.h"

namespace warmfuse::exec::cuda {
namespace {

using FastestWays = std::unordered_map<cache::Key, std::optional<std::string>, cache::KeyHash>;

/// By bucket. The GPU's lock guards them.
FastestWays& fastest_ways_on(const Gpu& gpu) {
  static auto* const all = new std::array<FastestWays, std::numeric_limits<std::int8_t>::max() + 1>;
  return (*all)[gpu.device.index()];
}

/// What was found holds for one kind of GPU, and for one version of the emitters and of NVRTC.
cache::Key disk_key_of(const Gpu& gpu, const Choice& choice) {
  cache::Hasher hasher;
  hasher.add(choice.bucket).add(gpu.properties.architecture).add(gpu.properties.multiprocessors);
  return hasher.add(codegen::cuda::key_of(codegen::cuda::FixedSpec())).add(nvrtc().version).finish();
}

}  // namespace

void add_to_bucket(cache::Hasher& hasher, std::initializer_list<std::int64_t> sizes) {
  for (const std::int64_t size : sizes) hasher.add(std::bit_ceil(static_cast<std::uint64_t>(size)));
}

// Ranks that compute the same value must get the same bits, which they would not if each timed its own GPU.
bool tunes() { return settings().cuda_tuning && settings().ranks == 1; }

std::optional<std::string> fastest_way(Gpu& gpu, const Choice& choice) {
  const std::scoped_lock lock(gpu.mutex());
  const auto [entry, is_new] = fastest_ways_on(gpu).try_emplace(choice.bucket);
  if (is_new) entry->second = disk_cache().load(disk_key_of(gpu, choice));
  return entry->second;
}

void keep_fastest_way(Gpu& gpu, const Choice& choice, const std::string& way) {
  const std::scoped_lock lock(gpu.mutex());
  fastest_ways_on(gpu)[choice.bucket] = way;
  disk_cache().store(disk_key_of(gpu, choice), way, "tuning of " + choice.name);
}

}  // namespace warmfuse::exec::cuda
