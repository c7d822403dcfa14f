#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "codegen/chain.h"
#include "codegen/cpu/matmul_engine.h"
#include "codegen/task.h"
#include "jit/cpu/kernel_cache.h"
#include "jit/cpu/lookahead.h"
#include "jit/instruction.h"

namespace warmfuse::exec::cpu {

class ChainScope;

using codegen::Task;
using codegen::cpu::MatmulEngine;

/// How this processor's vector unit multiplies matrices of `dtype`.
inline MatmulEngine engine_for(DType dtype) { return MatmulEngine::of(codegen::cpu::host_target(), dtype); }

/// For each sort: how many of its first positions anything reads. For `topk`, only k.
using PositionsRead = std::unordered_map<ir::Id, std::int64_t>;
PositionsRead find_positions_read(const ir::Program& program);

/// What is known while a core's instructions are made.
struct Context {
  const ir::Program& program;
  const codegen::Schedule& schedule;
  const Places& places;
  const PositionsRead& positions_read;
  KernelBatch& kernels;
  Float32MatmulPrecision precision = Float32MatmulPrecision::Highest;
  /// For the stages of a chain, which run on a frame of their own.
  ChainScope* chain = nullptr;

  /// For a Matmul or a GroupedMatmul. It depends on the processor, the precision and the shapes alone.
  MatmulEngine engine_of(const ir::Node& product) const;
  Place place_of(const ir::Layout& layout) const;
  /// Whether a layout's elements may have to come from beyond the thread's own caches.
  bool may_be_far(const ir::Layout& layout) const;
};

/// An instruction that a chain can also run on a few bands of its rows at a time, to the same bits.
class RowInstruction : public Instruction {
 public:
  /// Lists what `run_rows` touches first.
  virtual void announce(Frame frame, std::int64_t first, std::int64_t end, Regions& regions) const = 0;
  /// A matmul fetches `later` as it ends.
  virtual void run_rows(Frame frame, std::int64_t first, std::int64_t end, const Regions& later) const = 0;
  /// After all rows.
  virtual void finish(Frame frame) const = 0;
};

std::unique_ptr<RowInstruction> loop_instruction(const Context& context, const codegen::Loop& loop);
std::unique_ptr<RowInstruction> matmul_instruction(const Context& context, ir::Id matmul,
                                                   const codegen::Loop& epilogue);
std::unique_ptr<Instruction> grouped_instruction(const Context& context, ir::Id id);
/// `tasks` are the chain's own.
std::unique_ptr<Instruction> chain_instruction(const Context& context, const codegen::Chain& chain,
                                               std::span<const Task> tasks);

std::unique_ptr<Instruction> attention_instruction(const Context& context, ir::Id region, const codegen::Loop& tile);

/// Running sums, sorts and checks are serial along their axis, and run as plain C++.
std::unique_ptr<Instruction> host_instruction(const Context& context, ir::Id id);

}  // namespace warmfuse::exec::cpu
