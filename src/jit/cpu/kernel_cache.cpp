#include "jit/cpu/kernel_cache.h"

#include <atomic>
#include <chrono>

#include "cache/disk_store.h"
#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/log.h"
#include "support/process_mutex.h"
#include "support/settings.h"

namespace warmfuse::exec::cpu {
namespace {

using codegen::cpu::host_target;

constinit std::atomic<std::int64_t> live_kernels = 0;

struct Kernels {
  cache::DiskStore disk{settings().cache_dir};
  cache::Key toolchain = toolchain_key(host_target());
  std::unordered_map<cache::Key, std::weak_ptr<MachineCode>, cache::KeyHash> in_memory;
};

/// Needs the kernels' lock.
Kernels& kernels() {
  static auto* const instance = new Kernels;
  return *instance;
}

std::string compile(const codegen::cpu::Kernel& kernel) {
  const auto start = std::chrono::steady_clock::now();
  std::string object = codegen::cpu::compile(kernel, host_target());
  if (log_enabled(Topic::Kernels)) {
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    log(Topic::Kernels, fmt::format("compiled in {:.1f} ms: {}", time.count(), codegen::cpu::to_string(kernel)));
  }
  return object;
}

}  // namespace

MachineCode::~MachineCode() {
  if (entry_ != nullptr) --live_kernels;
}

KernelBatch::KernelBatch() : turn_(process_mutex(Lock::Kernels)), toolchain_(kernels().toolchain) {
  auto& in_memory = kernels().in_memory;
  if (std::ssize(in_memory) > 2 * live_kernels + 256) {
    std::erase_if(in_memory, [](const auto& entry) { return entry.second.expired(); });
  }
}

KernelHandle KernelBatch::request(const codegen::cpu::Kernel& kernel) {
  const cache::Key key = key_of(kernel, toolchain_);
  if (const auto found = requests_.find(key); found != requests_.end()) return found->second.code;
  std::weak_ptr<MachineCode>& shared = kernels().in_memory[key];
  std::shared_ptr<MachineCode> code = shared.lock();
  if (!code) shared = code = std::make_shared<MachineCode>();
  requests_.emplace(key, Request{.kernel = kernel, .code = code});
  return code;
}

KernelBatch::Outcome KernelBatch::load() {
  std::vector<const decltype(requests_)::value_type*> missing;
  for (const auto& entry : requests_) {
    if (entry.second.code->entry_ == nullptr) missing.push_back(&entry);
  }
  std::atomic<std::int64_t> compiled = 0;
  const cache::DiskStore& disk = kernels().disk;
  parallel_for(std::ssize(missing), [&](std::int64_t i) {
    const auto& [key, request] = *missing[i];
    std::optional<std::string> object = disk.load(key);
    if (!object) {
      object = compile(request.kernel);
      disk.store(key, *object);
      ++compiled;
    }
    MachineCode& code = *request.code;
    code.entry_ = code.object_.emplace(*object, codegen::cpu::entry_name).entry();
    code.bytes_ = round_up(std::ssize(*object), 4096) + 4096;  // Code and constants lie on pages of their own.
    ++live_kernels;
  });

  Outcome outcome{.compiled = compiled, .loaded = std::ssize(missing) - compiled};
  for (const auto& [key, request] : requests_) outcome.code_bytes += request.code->bytes_;
  return outcome;
}

std::int64_t kernels_in_memory() { return live_kernels; }

}  // namespace warmfuse::exec::cpu
