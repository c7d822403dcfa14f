#pragma once

#include <memory>
#include <span>
#include <vector>

#include "codegen/chain.h"
#include "codegen/lower.h"
#include "jit/cpu/kernel_cache.h"
#include "jit/instruction.h"
#include "jit/task.h"

namespace warmfuse::exec::cpu {

/// What is known while a core's instructions are made.
struct Context {
  const ir::Program& program;
  const codegen::Schedule& schedule;
  const Places& places;
  KernelBatch& kernels;
  /// A chain gives its instructions a frame of their own. This lists the buffer behind each slot after the zero slot.
  std::vector<ir::Id>* chain_slots = nullptr;

  Place place_of(const ir::Layout& layout) const;
};

/// Rows are handed out in bands of this many, and each band has its own partial sums.
inline constexpr std::int64_t band_rows = 24;

/// An instruction that a chain can also run on a few bands of its rows at a time, to the same bits.
class RowInstruction : public Instruction {
 public:
  /// The size of `shared`, the memory that all threads of one run use. A multiple of 64.
  virtual std::int64_t shared_bytes() const = 0;
  /// Piece `piece` of `pieces` of what has to be done before any rows run.
  virtual void prepare(Frame /*frame*/, Address /*shared*/, std::int64_t /*piece*/, std::int64_t /*pieces*/) const {}
  virtual void run_rows(Frame frame, Address shared, std::int64_t first, std::int64_t end) const = 0;
  /// After all rows.
  virtual void finish(Frame frame, Address shared) const = 0;
};

std::unique_ptr<RowInstruction> loop_instruction(const Context& context, const codegen::Loop& loop);
std::unique_ptr<RowInstruction> matmul_instruction(const Context& context, ir::Id matmul,
                                                   const codegen::Loop& epilogue);
/// `tasks` are the chain's own.
std::unique_ptr<Instruction> chain_instruction(const Context& context, const codegen::Chain& chain,
                                               std::span<const Task> tasks);

std::unique_ptr<Instruction> attention_instruction(const Context& context, ir::Id region, const codegen::Loop& tile);

/// Scans, sorts and checks are serial along their axis, and run as plain C++.
std::unique_ptr<Instruction> host_instruction(const Context& context, ir::Id id);

}  // namespace warmfuse::exec::cpu
