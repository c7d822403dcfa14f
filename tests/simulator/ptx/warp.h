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

inline void keep_results(uint64_t* out, const std::array<uint64_t, warp_size>& results, Lanes lanes) {
  if (lanes == all_lanes) {
    for (int lane = 0; lane < warp_size; lane += 4) std::memcpy(out + lane, &results[lane], 4 * sizeof *out);
  } else {
    for_lanes(lanes, [&](int lane) { out[lane] = results[lane]; });
  }
}

/// The handler that applies `uint64_t f(const Instruction&, Inputs)` in each lane. `f` must accept any bits.
template <class F>
Handler each_lane(F /*f*/) {
  return [](Warp& warp, const Instruction& instruction, Lanes lanes) __attribute__((flatten)) {
    const uint64_t *a = warp[instruction.in[0]], *b = warp[instruction.in[1]];
    const uint64_t *c = warp[instruction.in[2]], *d = warp[instruction.in[3]];
    // Idle lanes are computed too, into an array that nothing aliases, so that this loop can be vectorised.
    std::array<uint64_t, warp_size> results;
    for (int lane = 0; lane < warp_size; ++lane)
      results[lane] = F{}(instruction, Inputs{a[lane], b[lane], c[lane], d[lane]});
    keep_results(warp[instruction.out[0]], results, lanes);
  };
}

/// The 16 bytes at the address that one lane gives, after the checks of a load.
const std::byte* load_matrix_row(Warp& warp, int lane, const Instruction& instruction);

}  // namespace warmfuse::simulator
