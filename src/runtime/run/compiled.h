#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "ir/saved_values.h"
#include "jit/core.h"
#include "jit/description.h"
#include "runtime/run/counters.h"
#include "runtime/run/feed.h"
#include "support/function_ref.h"

namespace warmfuse::runtime {

using ModuleNodes = std::vector<std::pair<ir::Label, ir::Id>>;

/// An entry of the core cache: a program, its core, and what its backward node needs.
struct Compiled {
  cache::Key id;
  passes::PassMask disabled = 0;
  /// Where it runs.
  Device device;
  /// For a backward program, with the meaning of its inputs and outputs. The nodes are dropped if there is nothing
  /// to differentiate or check.
  ir::BackwardProgram source;
  ir::BackwardNeeds needs;
  /// If the program is a recording's, batched or rolled: what makes its inputs of the recording's.
  std::optional<Feeder> feeder;
  /// Whether the recording asks for values to be computed again, which pieces would keep instead.
  bool has_checkpoints = false;
  /// The nodes of the recording, if it is from one.
  ir::Id recorded_nodes = 0;
  /// Positions among the inputs: of `needs.inputs`, and of the updates' targets.
  std::vector<int> kept_inputs;
  std::vector<int> updated_inputs;
  /// On a GPU, the positions of the inputs whose values matter, and so must not be void.
  std::vector<int> read_inputs;
  /// Where a recording of this program has its module paths.
  ModuleNodes module_nodes;
  /// Its outputs are those of `saving_program`. Empty if it is only to be recorded into others.
  std::optional<exec::Core> core;
  /// Whether its outline was new to its function, and whether the core was put together from pieces. Only then are
  /// its first hits counted.
  bool was_novel = false;
  bool is_pieced = false;
  mutable std::atomic<int> hits = 0;
  /// Whether WARMFUSE_CHECK has seen it run.
  mutable std::atomic<bool> checked = false;

  const ir::Program& program() const { return source.program; }
  /// The program with the saved values as further outputs, and without those that only give a history.
  ir::Program saving_program() const;
};
using CompiledPtr = std::shared_ptr<const Compiled>;

/// Is called after a miss has been built.
using Explain = FunctionRef<MissReason()>;

/// Makes cores in place of the devices' back ends. They run on the CPU, and no optional pass has seen their programs.
using CoreMaker = exec::Core (*)(const ir::Program& program);

/// Finds the core of a recorded program, or else builds it. `history_only` is as in `ir::BackwardProgram`.
CompiledPtr obtain_forward(const ir::Program& recorded, std::span<const int> history_only, Device device,
                           CoreMaker maker, Account* account, Explain explain);
/// Finds the core for what `content` has hashed, or else builds it from the differentiated program that `make` returns.
CompiledPtr obtain_backward(cache::Hasher& content, Device device, CoreMaker maker, Account* account,
                            FunctionRef<ir::BackwardProgram()> make, Explain explain);
/// The same for a backward program that is to be recorded into others, and so gets no core. The cache's bound and
/// clearing cover it too.
CompiledPtr obtain_program(const cache::Key& content, FunctionRef<ir::BackwardProgram()> make);
/// Null if it has been evicted.
CompiledPtr find_compiled(const cache::Key& id, Account* account);

}  // namespace warmfuse::runtime
