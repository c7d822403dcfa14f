#include "jit/kernel_cache.h"

#include <atomic>
#include <vector>

#include "cache/disk_store.h"
#include "jit/cpu/thread_pool.h"
#include "support/dump.h"
#include "support/error.h"
#include "support/log.h"
#include "support/process_mutex.h"
#include "support/settings.h"
#include "support/trace.h"

namespace warmfuse::exec {
namespace {

constinit std::atomic<std::int64_t> live_kernels = 0;

struct Kernels {
  cache::DiskStore disk{settings().disk_cache_bytes > 0 ? settings().cache_dir : "", settings().disk_cache_bytes};
  std::unordered_map<cache::Key, std::weak_ptr<MachineCode>, cache::KeyHash> in_memory;
};

/// Needs the kernels' lock.
Kernels& kernels() {
  static auto* const instance = new Kernels;
  return *instance;
}

std::optional<LoadedCode> from_disk(const cache::DiskStore& disk, const cache::Key& key, const KernelRecipe& recipe) {
  if (dump_enabled()) return std::nullopt;  // Only compiling gives the sources.
  trace::Span span(trace::Category::Load, "disk load");
  const std::optional<std::string> bytes = disk.load(key);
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

LoadedCode from_source(const cache::DiskStore& disk, const cache::Key& key, const KernelRecipe& recipe) {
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
  disk.store(key, bytes, recipe.name);
  return code;
}

}  // namespace

MachineCode::~MachineCode() {
  if (loaded_.entry != nullptr) --live_kernels;
}

KernelBatch::KernelBatch() : turn_(process_mutex(Lock::Kernels)) {
  auto& in_memory = kernels().in_memory;
  if (std::ssize(in_memory) > 2 * live_kernels + 256) {
    std::erase_if(in_memory, [](const auto& entry) { return entry.second.expired(); });
  }
}

KernelHandle KernelBatch::request(const cache::Key& key, FunctionRef<KernelRecipe()> recipe) {
  if (const auto found = requests_.find(key); found != requests_.end()) return latest_.emplace_back(found->second.code);
  std::weak_ptr<MachineCode>& shared = kernels().in_memory[key];
  Request request{.code = shared.lock(), .recipe = {}};
  // A batch that failed may have left it unloaded.
  if (!request.code || request.code->loaded_.entry == nullptr) request.recipe = recipe();
  if (!request.code) shared = request.code = std::make_shared<MachineCode>(request.recipe->name);
  return latest_.emplace_back(requests_.emplace(key, std::move(request)).first->second.code);
}

KernelBatch::Outcome KernelBatch::load() {
  std::vector<const decltype(requests_)::value_type*> missing;
  for (const auto& entry : requests_) {
    if (entry.second.code->loaded_.entry == nullptr) missing.push_back(&entry);
  }
  std::atomic<std::int64_t> compiled = 0;
  const cache::DiskStore& disk = kernels().disk;
  cpu::parallel_for(std::ssize(missing), [&](std::int64_t i) {
    const auto& [key, request] = *missing[i];
    std::optional<LoadedCode> code = from_disk(disk, key, *request.recipe);
    if (!code) {
      code = from_source(disk, key, *request.recipe);
      ++compiled;
    }
    request.code->loaded_ = std::move(*code);
    ++live_kernels;
  });

  Outcome outcome{.compiled = compiled, .loaded = std::ssize(missing) - compiled};
  for (const auto& [key, request] : requests_) outcome.code_bytes += request.code->loaded_.bytes;
  return outcome;
}

std::int64_t kernels_in_memory() { return live_kernels; }

}  // namespace warmfuse::exec
