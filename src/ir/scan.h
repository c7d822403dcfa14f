#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ir/builder.h"
#include "support/function_ref.h"

// Sub-programs. A Scan node runs another program, its body, a number of times; each time is a turn. A call is a scan of
// one turn. The node has no value of its own: ScanCarry and ScanStack nodes take values from it.
namespace warmfuse::ir {

/// How a body gets one of its inputs from the scan's operand in the same position.
enum class Feed : std::uint8_t {
  Carried,  ///< The operand at first, and then what the turn before has left.
  Scanned,  ///< The operand is [turns, elements], and each turn gets its own row.
  Shared,   ///< The operand, in every turn.
};

/// It has no effects, updates or markers, and reads no scalar table: a number comes in as an operand.
struct Body {
  /// The inputs are the carried ones, the scanned ones and then the shared ones, all dense. The first outputs are the
  /// next values of the carried inputs. The others are what the body was made to give, but a ScanStack may name any
  /// node. That lets a derivative ask for what it needs without changing the body.
  Program program;
  std::size_t carried = 0;
  std::size_t scanned = 0;
  std::vector<Id> inputs;
  cache::Key id;
  /// Whether the last input has an i32 for each turn, which is 0 if a back end may leave that turn out. The carries
  /// then stay as they are, and the turn's rows of the stacks are zeros.
  bool guarded = false;

  Feed feed(std::size_t input) const {
    return input < carried ? Feed::Carried : input < carried + scanned ? Feed::Scanned : Feed::Shared;
  }
  std::span<const Id> further_outputs() const { return std::span(program.outputs).subspan(carried); }
};
using BodyPtr = std::shared_ptr<const Body>;

BodyPtr make_body(Program program, std::size_t carried, std::size_t scanned, bool guarded = false);

/// Appends a Scan. The nodes that take its values should follow it at once, which is where its derivative looks.
Value scan(Builder& builder, BodyPtr body, std::span<const Value> operands, attr::Scan turns);
/// What the last turn leaves for carried input number `input`.
Value final_carry(Value scan, std::size_t input);
/// The values of the body's `node` as [turns, elements], with a turn's at the row that it read.
Value stack_of(Value scan, Id node);
/// `stack` as a value of `shape` for each turn.
inline Value by_turn(Value stack, const Shape& shape) { return reshape(stack, shape.inserted(0, stack.shape()[0])); }

/// A value that is taken from a scan: a ScanCarry or a ScanStack, and its number.
struct Taken {
  Op op;
  Id number;

  static Taken by(const Node& result) { return {.op = result.op, .number = number_of(result)}; }
  friend auto operator<=>(const Taken&, const Taken&) = default;
};

/// For each input of a body: whether a gradient reaches it from the `seeded` values, through any number of turns.
std::vector<bool> inputs_reached(const Body& body, std::span<const Taken> seeded);
/// The nodes of a body from which a gradient flows on to the `marked` inputs, in this turn or an earlier one.
PerNode<bool> leading_to_inputs(const Body& body, const std::vector<bool>& marked);

/// A body that was cut out of a larger program.
struct Outline {
  Program program;
  std::size_t scanned = 0;
  /// The node of the larger program that each input stands for.
  std::vector<Id> sources;
};
/// What a node of the larger program is to the body.
enum class Cut : std::uint8_t { Inside, Scanned, Shared };

/// What computes `outputs` from the `carried` nodes and from those that `cut` leaves outside. It takes time for the
/// body's nodes alone, and equal blocks of one program give equal bodies.
Outline outline(const Program& whole, std::span<const Id> carried, std::span<const Id> outputs,
                FunctionRef<Cut(Id)> cut);

/// For each Scan of a program, in order: the node, and those that take its values.
struct ScanUse {
  Id scan;
  std::vector<Id> results;
};
std::vector<ScanUse> scans_of(const Program& program);

/// `program`, with each body changed as a program of its own. `change` keeps the inputs and the outputs in order, and
/// sees equal bodies once.
Program change_bodies(Program program, FunctionRef<Program(const Program&)> change);

}  // namespace warmfuse::ir
