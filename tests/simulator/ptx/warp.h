// The state that instructions work on. A warp's lanes run together, so that decoding is paid once for 32 threads.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "simulator/ptx/kernel.h"
#include "simulator/ptx/races.h"

namespace warmfuse::simulator {

/// What the warps of the running block share.
struct Block {
  const Kernel& kernel;
  Memory& memory;
  RaceDetector races;
  /// For each variable, one region; for a local one, a region for each thread, made on first use.
  std::vector<std::vector<std::unique_ptr<Region>>> variables;
  int thread = 0;  ///< The one that a fault is about.
};

/// A cp.async that has been issued and not yet awaited.
struct PendingCopy {
  uint64_t address;
  std::array<std::byte, 16> data;
  int bytes;
  int age;  ///< The number of commits since it was issued.
};

struct Warp {
  /// A register holds its value in its low bits. The rest are arbitrary, so each reader cuts it to its own type.
  uint64_t* operator[](Slot slot) const { return registers + size_t{slot} * warp_size; }

  /// Names the lane in any fault that follows, and returns its thread.
  int enter(int lane) const { return block->thread = index * warp_size + lane; }

  Block* block = nullptr;
  uint64_t* registers = nullptr;
  int index = 0;
  std::array<std::vector<PendingCopy>, warp_size> copies;
};

template <class F>
[[gnu::always_inline]] inline void for_lanes(Lanes lanes, F body) {
  for (; lanes != 0; lanes &= lanes - 1) body(std::countr_zero(lanes));
}

/// Cuts a register to the type, and extends it by sign or by zeros.
inline uint64_t extend(uint64_t bits, Type type) {
  const int unused = 64 - type.bits;
  if (type.kind == Type::Signed) return static_cast<uint64_t>(static_cast<int64_t>(bits << unused) >> unused);
  return bits << unused >> unused;
}

struct Inputs {
  uint64_t a, b, c, d;
};

/// The handler that applies `uint64_t f(const Instruction&, Inputs)` in each lane.
template <class F>
Handler each_lane(F /*f*/) {
  return [](Warp& warp, const Instruction& instruction, Lanes lanes) {
    const Instruction own = instruction;  // Stores to registers cannot alias a copy, so its fields are read once.
    uint64_t* out = warp[own.out[0]];
    const uint64_t *a = warp[own.in[0]], *b = warp[own.in[1]], *c = warp[own.in[2]], *d = warp[own.in[3]];
    for_lanes(lanes, [&](int lane) { out[lane] = F{}(own, Inputs{a[lane], b[lane], c[lane], d[lane]}); });
  };
}

/// Checks a read by one lane, and returns the bytes.
const std::byte* checked_load(Warp& warp, int lane, const Instruction& instruction, uint64_t address, size_t bytes);

}  // namespace warmfuse::simulator
