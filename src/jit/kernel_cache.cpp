#include "jit/kernel_cache.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <vector>

#include "cache/disk_store.h"
#include "jit/cpu/thread_pool.h"
#include "support/dump.h"
#include "support/error.h"
#include "support/log.h"
#include "support/settings.h"
#include "support/trace.h"

namespace warmfuse::exec {
namespace {

constinit std::atomic<std::int64_t> live_kernels = 0;

/// Where the batches of all threads look for a kernel. Needs the kernels' lock.
std::weak_ptr<MachineCode>& place_in_memory(const cache::Key& key) {
  static auto& in_memory = *new std::unordered_map<cache::Key, std::weak_ptr<MachineCode>, cache::KeyHash>;
  static std::size_t sweep_at = 0;
  if (in_memory.size() >= sweep_at) {
    std::erase_if(in_memory, [](const auto& entry) { return entry.second.expired(); });
    sweep_at = 2 * in_memory.size() + 256;
  }
  return in_memory[key];
}

std::optional<LoadedCode> from_disk(const cache::Key& key, const KernelRecipe& recipe) {
  if (dump_enabled()) return std::nullopt;  // Only compiling gives the sources.
  trace::Span span(trace::Category::Load, "disk load");
  const std::optional<std::string> bytes = disk_cache().load(key);
  if (span) span.args().add("kernel", recipe.name).add("outcome", bytes ? "hit" : "miss");
  if (!bytes) return std::nullopt;
  try {
    LoadedCode code = recipe.load(*bytes);
    if (log_enabled(Topic::Kernels, LogLevel::Debug)) log(Topic::Kernels, fmt::format("loaded {}", recipe.name));
    return code;
  } catch (const Error& error) {
    log(Topic::Cache, fmt::format("ignoring the disk entry {}: {}", to_string(key), error.what()));
    return std::nullopt;
  }
}

LoadedCode from_source(const cache::Key& key, const KernelRecipe& recipe) {
  const trace::Time start = trace::now();
  trace::Span compiling(trace::Category::Compile, recipe.name);
  const std::string bytes = recipe.compile();
  if (compiling) compiling.args().add("key", to_string(key)).add("code_bytes", bytes.size());
  compiling.end();
  if (log_enabled(Topic::Kernels)) {
    log(Topic::Kernels,
        fmt::format("compiled {} in {:.1f} ms", recipe.name, static_cast<double>(trace::now() - start) / 1e6));
  }

  trace::Span span(trace::Category::Load, "link and store");
  if (span) span.args().add("kernel", recipe.name);
  LoadedCode code = recipe.load(bytes);  // First, so that what cannot be loaded is not kept.
  disk_cache().store(key, bytes, recipe.name);
  return code;
}

}  // namespace

const cache::DiskStore& disk_cache() {
  static const auto* const store =
      new cache::DiskStore(settings().disk_cache_bytes > 0 ? settings().cache_dir : "", settings().disk_cache_bytes);
  return *store;
}

MachineCode::~MachineCode() {
  if (ready_) --live_kernels;
}

KernelHandle KernelBatch::request(const cache::Key& key, FunctionRef<KernelRecipe()> recipe) {
  if (const auto found = requests_.find(key); found != requests_.end()) return latest_.emplace_back(found->second.code);
  Request request;
  {
    const std::scoped_lock lock(process_mutex(Lock::Kernels));
    std::weak_ptr<MachineCode>& shared = place_in_memory(key);
    request.code = shared.lock();
    // Another batch may have asked for it first, and may yet fail.
    if (!request.code || !request.code->ready_) request.recipe = recipe();
    if (!request.code) shared = request.code = std::make_shared<MachineCode>(request.recipe->name);
  }
  return latest_.emplace_back(requests_.emplace(key, std::move(request)).first->second.code);
}

KernelBatch::Outcome KernelBatch::load() {
  using Entry = decltype(requests_)::value_type;
  std::vector<const Entry*> missing;
  for (const Entry& entry : requests_) {
    if (!entry.second.code->ready_) missing.push_back(&entry);
  }
  // The longest go first, so that the threads finish together.
  std::ranges::sort(missing, std::greater(), [](const Entry* entry) { return entry->second.recipe->effort; });

  std::atomic<std::int64_t> compiled = 0;
  std::atomic<std::int64_t> loaded = 0;
  // Needs the kernel's lock.
  const auto make = [&](const Entry& entry) {
    const auto& [key, request] = entry;
    if (request.code->ready_) return;
    std::optional<LoadedCode> code = from_disk(key, *request.recipe);
    ++(code ? loaded : compiled);
    request.code->loaded_ = code ? std::move(*code) : from_source(key, *request.recipe);
    request.code->ready_ = true;
    ++live_kernels;
  };
  std::atomic<std::size_t> next = 0;
  cpu::parallel_for(std::ssize(missing), [&](std::int64_t) {
    const Entry& entry = *missing[next++];
    if (const std::unique_lock lock(entry.second.code->making_, std::try_to_lock); lock) make(entry);
  });
  // Only now does it wait for those that other batches were making. One that failed there is tried again here.
  for (const Entry* const entry : missing) {
    const std::scoped_lock lock(entry->second.code->making_);
    make(*entry);
  }

  Outcome outcome{.compiled = compiled, .loaded = loaded};
  for (const auto& [key, request] : requests_) outcome.code_bytes += request.code->loaded_.bytes;
  return outcome;
}

std::int64_t kernels_in_memory() { return live_kernels; }

}  // namespace warmfuse::exec
