#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "codegen/cpu/kernels.h"
#include "jit/cpu/linker.h"

namespace warmfuse::exec::cpu {

/// A kernel's machine code. All cores that use the kernel share it, and it is freed with the last of them.
class MachineCode {
 public:
  MachineCode() = default;
  MachineCode(const MachineCode&) = delete;
  MachineCode& operator=(const MachineCode&) = delete;
  ~MachineCode();

  template <class Function>
  Function as() const {
    return reinterpret_cast<Function>(entry_);
  }

 private:
  friend class KernelBatch;
  std::optional<LinkedObject> object_;
  void* entry_ = nullptr;
  std::int64_t bytes_ = 0;
};

using KernelHandle = std::shared_ptr<const MachineCode>;

/// The kernels of one core, gathered so that the missing ones compile in parallel.
class KernelBatch {
 public:
  /// Batches take turns, so that threads which want the same kernel compile it once.
  KernelBatch();

  /// The handle can be called once `load` has returned.
  KernelHandle request(const codegen::cpu::Kernel& kernel);

  struct Outcome {
    std::int64_t compiled = 0;
    std::int64_t loaded = 0;  ///< From the disk cache.
    std::int64_t code_bytes = 0;
  };
  Outcome load();

 private:
  struct Request {
    codegen::cpu::Kernel kernel;
    std::shared_ptr<MachineCode> code;
  };
  std::unique_lock<std::mutex> turn_;
  cache::Key toolchain_;
  std::unordered_map<cache::Key, Request, cache::KeyHash> requests_;
};

/// How many kernels have machine code in memory.
std::int64_t kernels_in_memory();

}  // namespace warmfuse::exec::cpu
