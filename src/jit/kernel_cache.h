#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cache/key.h"
#include "support/function_ref.h"
#include "support/process_mutex.h"

namespace warmfuse::cache {
class DiskStore;
}

namespace warmfuse::exec {

/// Machine code that a back end has made ready to call.
struct LoadedCode {
  /// The address or handle to call it by.
  void* entry = nullptr;
  /// Unloads it when released.
  std::shared_ptr<void> owner;
  /// The memory that it takes.
  std::int64_t bytes = 0;
};

/// How to get a kernel that is not in memory. The callbacks run on any thread, beside those of other kernels.
struct KernelRecipe {
  /// For logs, traces and dumps.
  std::string name;
  /// Gives the bytes that the disk cache keeps.
  std::function<std::string()> compile;
  /// If this throws an Error for bytes from the disk, the kernel is compiled afresh.
  std::function<LoadedCode(std::string_view bytes)> load;
  /// Ranks the kernels of one back end by how long they are likely to take to compile.
  std::int64_t effort = 0;
};

/// A kernel's machine code. All cores that use the kernel share it, and it is freed with the last of them.
class MachineCode {
 public:
  explicit MachineCode(std::string name) : name_(std::move(name)) {}
  MachineCode(const MachineCode&) = delete;
  MachineCode& operator=(const MachineCode&) = delete;
  ~MachineCode();

  const std::string& name() const { return name_; }
  template <class Function>
  Function as() const {
    return reinterpret_cast<Function>(loaded_.entry);
  }

 private:
  friend class KernelBatch;
  std::string name_;
  /// Held by the thread that is compiling or loading it.
  std::mutex making_;
  /// Once this is set, `loaded_` no longer changes.
  std::atomic<bool> ready_ = false;
  LoadedCode loaded_;
};

using KernelHandle = std::shared_ptr<const MachineCode>;

/// The kernels of one core, gathered so that the missing ones compile in parallel. The batches of several threads
/// work side by side, and a kernel that they have in common is compiled by one of them. A thread may hold only one.
class KernelBatch {
 public:
  /// `key` covers everything that changes the loaded code. `recipe` is called only if that is not in memory.
  /// The handle can be called once `load` has returned.
  KernelHandle request(const cache::Key& key, FunctionRef<KernelRecipe()> recipe);

  /// What has been requested since the last call, and so which kernels the latest instruction uses.
  std::vector<KernelHandle> take_latest() { return std::exchange(latest_, {}); }

  struct Outcome {
    std::int64_t compiled = 0;
    std::int64_t loaded = 0;  ///< From the disk cache.
    std::int64_t code_bytes = 0;
  };
  Outcome load();

 private:
  struct Request {
    std::shared_ptr<MachineCode> code;
    std::optional<KernelRecipe> recipe;
  };
  DelayFork delay_fork_;
  std::unordered_map<cache::Key, Request, cache::KeyHash> requests_;
  std::vector<KernelHandle> latest_;
};

/// Where machine code and the results of tuning are kept.
const cache::DiskStore& disk_cache();

/// How many kernels have machine code in memory.
std::int64_t kernels_in_memory();

}  // namespace warmfuse::exec
