#pragma once

#include "ir/builder.h"

// Ops between ranks. One rule gives their derivatives: a value that is equal on all ranks counts once, and has its
// whole gradient on each. Replicate marks where the ranks begin to use such a value differently.
namespace warmfuse::ir {

/// The attributes of an exchange, or of a Replicate. The defaults are those of a process by itself.
struct Ranks {
  std::int64_t group = 0;
  std::int64_t size = 1;
  std::int64_t rank = 0;
  /// The root, the receiver or the sender.
  std::int64_t peer = 0;
  /// What is exchanged, for messages. The ranks must agree on it.
  Label label = 0;
  /// It may start before the exchanges that are not early, as no such exchange uses its group.
  bool early = false;

  static Ranks of(const Node& node);
  Shape attrs() const { return {group, size, rank, peer, label, early ? 1 : 0}; }
};

Shape exchanged_shape(Op op, const Shape& operand, const Ranks& ranks);
/// A Replicate or an exchange.
Value collective(Op op, Value x, Ranks ranks);
Value collective_derivative(Value result, Value grad);

bool has_exchange(const Program& program);

}  // namespace warmfuse::ir
