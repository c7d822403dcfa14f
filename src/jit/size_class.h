#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

// What the pools of all devices share.
namespace warmfuse::exec {

struct SizeClass {
  int index;
  std::int64_t bytes;
};

/// Multiples of 64 up to 1 KB, then eight classes per doubling: those waste at most an eighth.
constexpr SizeClass class_of(std::int64_t bytes) {
  const auto last = static_cast<std::uint64_t>(std::max<std::int64_t>(bytes, 1) - 1);
  const int shift = std::max(static_cast<int>(std::bit_width(last)) - 4, 6);
  const auto steps = static_cast<std::int64_t>(last >> shift);
  return {.index = (shift - 6) * 8 + static_cast<int>(steps), .bytes = (steps + 1) << shift};
}

/// The idle bytes that a pool may keep as it grows: in all it holds a little over twice the most that was ever in use.
constexpr std::int64_t idle_allowance(std::int64_t in_use, std::int64_t peak) {
  constexpr std::int64_t slack_bytes = std::int64_t{32} << 20;
  return 2 * std::max(peak, in_use) + slack_bytes - in_use;
}

}  // namespace warmfuse::exec
