// A kernel in the form that runs: calls are inlined, and every operand is a slot in the warp's register file.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "simulator/memory.h"
#include "simulator/ptx/syntax.h"

namespace warmfuse::simulator {

struct Warp;
struct Instruction;

using Slot = uint32_t;
using Lanes = uint32_t;
using Handler = void (*)(Warp& warp, const Instruction& instruction, Lanes lanes);

constexpr int warp_size = 32;
constexpr Lanes all_lanes = ~Lanes{0};

/// The special registers, in the order of the first slots. Three more follow: a sink, a zero and the carry flag.
constexpr std::array special_registers = {
    "%tid.x",   "%tid.y",    "%tid.z",    "%ntid.x",   "%ntid.y", "%ntid.z", "%ctaid.x",     "%ctaid.y",
    "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "%warpid", "%lanemask_lt", "%dynamic_smem_size",
    "WARP_SZ"};
constexpr Slot block_index_slot = 6;
constexpr Slot sink_slot = special_registers.size();
constexpr Slot zero_slot = sink_slot + 1;
constexpr Slot carry_slot = sink_slot + 2;

enum class Flow : uint8_t {
  Next,
  Branch,  ///< To `targets[mode + in[0]]`; a plain branch has one target.
  Exit,
  Collective,  ///< Runs once the lanes named by `members` have all arrived.
  Barrier,
};

struct Instruction {
  Handler run = nullptr;
  Handler plain = nullptr;  ///< What `run` wraps, for a rounding mode or .sat.
  Flow flow = Flow::Next;
  Space space = Space::Generic;
  bool guard_value = true;
  bool flush = false;     ///< .ftz
  bool saturate = false;  ///< .sat
  Slot guard = 0;         ///< None if 0.
  Slot members = 0;
  std::array<Slot, 4> out{sink_slot, sink_slot, sink_slot, sink_slot};
  std::array<Slot, 10> in{zero_slot, zero_slot, zero_slot, zero_slot};
  Type type;
  Type source_type;
  int mode = 0;  ///< Which variant of the opcode; each handler has its own meaning for it.
  int count = 1;
  int rounding = 0;
  int64_t offset = 0;
  int line = 0;
};

/// A shared, local or parameter variable. Each has a window of its own in a 32-bit address space.
struct Variable {
  static constexpr int window_bits = 19;
  /// Added to such an address to make it generic.
  static constexpr uint64_t generic_offset = uint64_t{1} << 63;

  std::string name;
  Space space = Space::Local;
  uint32_t address = 0;
  size_t bytes = 0;
  bool is_dynamic = false;
};

struct Parameter {
  size_t offset;
  size_t bytes;
};

struct Kernel {
  std::string name;
  std::shared_ptr<const std::string> ptx;
  std::vector<Instruction> code;
  std::vector<uint32_t> targets;
  Slot slots = carry_slot + 1;
  std::map<uint64_t, Slot> constants;
  std::vector<Variable> variables;  ///< The parameters come first.
  std::vector<Parameter> parameters;
  size_t static_shared_bytes = 0;
  size_t local_bytes = 0;
  int max_threads = 0;
};

/// Decodes an entry point. `globals` gives the addresses of the module's global and constant variables.
/// Fails with CUDA_ERROR_INVALID_PTX on any opcode or modifier that the interpreter does not know.
Kernel decode_kernel(const ModuleSyntax& module, const FunctionSyntax& entry,
                     const std::map<std::string, uint64_t>& globals);

struct Launch {
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  size_t dynamic_shared_bytes;
  std::vector<std::byte> arguments;
};

/// Runs every block, and returns the number of instructions summed over threads. A fault names the place.
int64_t run_kernel(const Kernel& kernel, const Launch& launch, Memory& memory);

}  // namespace warmfuse::simulator
