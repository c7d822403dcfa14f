#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "cache/key.h"
#include "ir/op.h"
#include "support/element.h"

namespace warmfuse::codegen {

/// How an operand's address moves over a kernel's rows and columns.
enum class Access : std::uint8_t {
  Uniform,  ///< Not at all.
  Row,      ///< From row to row only.
  Dense,    ///< By one element per column.
  Strided,  ///< By a run-time stride per column.
};

struct Operand {
  DType dtype;
  Access access;
};

/// One value of a loop kernel.
struct Step {
  enum class Kind : std::uint8_t {
    Constant,  ///< `bits`.
    Load,      ///< The element of `operand`.
    Position,  ///< The address of `operand` itself, counted in elements.
    Random,    ///< The uniform number for that position, under the key `args[0]`.
    Gather,    ///< The element of `operand`, `args[0]` steps along its indexed axis.
    Compute,   ///< The elementwise `op` of `args`.
    Reduce,    ///< `args[0]` combined over the row with the elementwise `op`.
  };
  Kind kind = Kind::Constant;
  DType dtype = DType::Float32;
  ir::Op op = ir::Op::Copy;
  std::vector<int> args = {};
  int operand = -1;
  Bits bits = 0;
};

struct Store {
  int operand = -1;
  int value = -1;
  /// Copy overwrites. Add, Maximum and Minimum combine the value with what is there.
  ir::Op op = ir::Op::Copy;
  /// For a scatter: the step that says how far along the operand's indexed axis to go.
  int index = -1;
};

/// What to do at each element of a block of rows and columns. It holds no sizes, strides or users' scalars,
/// so one kernel serves every shape.
struct LoopKernel {
  std::vector<Operand> operands;
  std::vector<Step> steps;
  std::vector<Store> stores;
};

/// How often a value changes.
enum class Level : std::uint8_t { Uniform, Row, Element };

/// When each step runs. A row is swept once per stage; a reduction's result is known from the next stage on.
struct Staging {
  std::vector<Level> levels;
  std::vector<int> stages;
  /// For an element value that a later sweep reads: its place in the scratch rows. Else -1.
  std::vector<int> stashes;
  int stash_count = 0;
  /// The last stage that sweeps the row; -1 if nothing varies along it.
  int last_sweep = -1;
};
Staging stage(const LoopKernel& kernel);

Level level_of(Access access);
/// Whether a store happens at each element, and not once per row.
bool is_per_element(const LoopKernel& kernel, const Store& store);
/// The elementwise op that a reduction combines with, and the value that it starts from.
ir::Op combiner_of(ir::Op reduction);
Scalar identity_of(ir::Op combiner, DType dtype);

void hash_into(cache::Hasher& hasher, const LoopKernel& kernel);
/// Throws an InternalError that quotes a malformed kernel.
void verify(const LoopKernel& kernel);
std::string to_string(const LoopKernel& kernel);

}  // namespace warmfuse::codegen
