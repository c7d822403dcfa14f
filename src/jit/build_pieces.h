#pragma once

#include <memory>
#include <optional>

#include "cache/key.h"
#include "jit/core.h"

namespace warmfuse::exec {

/// Where the cores of pieces are kept.
class PieceStore {
 public:
  /// Null if there is none.
  virtual std::shared_ptr<const Core> find(const cache::Key& piece) = 0;
  virtual std::shared_ptr<const Core> build(const cache::Key& piece, const ir::Program& program) = 0;
  /// Whether a piece that has no core is to get one, and not to run node by node.
  virtual bool is_worth_building(const ir::Program& piece) = 0;

 protected:
  ~PieceStore() = default;
};

/// Puts a differentiated program together for the CPU from the cores of its pieces, which earlier programs have mostly
/// left. That takes a fraction of the time of `build`, and fuses less. Empty if the program cannot be cut.
std::optional<Built> build_pieces(const ir::Program& program, PieceStore& store);

/// A key for a program's ops and their operands, without sizes or attributes.
cache::Key outline_of(const ir::Program& program);

}  // namespace warmfuse::exec
