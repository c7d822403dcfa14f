#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "ir/program.h"
#include "jit/ranks/group.h"

namespace warmfuse::exec::ranks {

inline constexpr int channels = 4;
/// A checkpoint may be written while the others are in use.
inline constexpr int checkpoint_channel = 3;

/// One exchange, as a rank asks for it. The ranks compare their signatures before any element moves.
struct Message {
  const Group* group = nullptr;
  ir::Op op = ir::Op::AllReduce;
  int peer = 0;
  DType dtype = DType::UInt8;
  /// The operand's elements. With 0, the ranks only agree.
  std::int64_t count = 0;
  /// Such as "all_reduce of f32[4, 8]". That of a receive is the send's that it expects.
  std::string signature;
  /// Transfers between two ranks keep their order within a channel, of which there are `channels`.
  int channel = 0;

  bool is_transfer() const { return has(op, ir::PointToPoint); }
  std::int64_t bytes() const { return count * size_of(dtype); }
};

Message message_of(const ir::Program& program, ir::Id exchange);
/// The call and its ranks, for errors.
std::string describe(const Message& message);

// These return when this rank's part is done.

/// Waits for the other ranks, and ends the job unless their signatures are the same.
void agree(Message message);
/// A FromRoot, Send or Receive of host memory.
void exchange_bytes(Message message, std::span<std::byte> bytes);

/// Any bytes, by name.
using Entries = std::map<std::string, std::string>;
/// Those of each rank of the group, in order.
std::vector<Entries> gather_entries(const Group& group, const std::string& signature, const Entries& own);

}  // namespace warmfuse::exec::ranks
