#pragma once

#include <memory>
#include <optional>

#include "cache/key.h"
#include "ir/program.h"
#include "runtime/run/compiled.h"
#include "warmfuse/device.h"
#include "warmfuse/dtype.h"
#include "warmfuse/random.h"

namespace warmfuse::runtime {

/// All that decides what an op does on a thread, besides its arguments. Each has a scope of its own, such as
/// `GradMode`. Code that must save, reset or compare modes takes them all, as this value.
struct Modes {
  bool grad = true;
  /// What new nodes are stamped with.
  ir::Origin origin = {};
  std::optional<DType> autocast = {};
  /// Where new tensors are made, if not on the process's default device.
  std::optional<Device> device = {};
  CoreMaker core_maker = nullptr;
  /// The state of the generator that random ops draw from, if not the process's. A `GeneratorScope` owns the pointer.
  const std::shared_ptr<RandomState>* generator = nullptr;
};

/// This thread's.
Modes modes();
void set_modes(const Modes& modes);

/// For reading or setting a single mode, which ops do often. It does not hold `grad` and `origin`: the recording's
/// builder does, which stamps each node with them.
extern constinit thread_local Modes thread_modes;

/// Adds what a capture that was made in this thread's modes depends on.
void hash_modes(cache::Hasher& hasher);

/// Sets all modes until the end of the scope.
class ModeScope {
 public:
  explicit ModeScope(const Modes& inner) : outer_(modes()) { set_modes(inner); }
  ModeScope(const ModeScope&) = delete;
  ModeScope& operator=(const ModeScope&) = delete;
  ~ModeScope() { set_modes(outer_); }

 private:
  Modes outer_;
};

}  // namespace warmfuse::runtime
