#pragma once

#include <array>
#include <cstdint>

namespace warmfuse::ir {

/// The multipliers of Chris Wellons's public-domain "triple32" integer hash.
inline constexpr std::array<std::uint32_t, 3> random_multipliers = {0xED5AD4BB, 0xAC4C1B51, 0x31848BAB};

/// The definition of Op::Random, which every back end reproduces bit for bit. Three multiply-xorshift rounds
/// mix the position; half the key enters before the first and half after, so that two keys give unrelated streams.
constexpr float random_uniform(std::uint64_t key, std::uint64_t position) {
  std::uint32_t x = static_cast<std::uint32_t>(position) + static_cast<std::uint32_t>(key);
  x = (x ^ (x >> 17)) * random_multipliers[0];
  x ^= static_cast<std::uint32_t>(key >> 32) + static_cast<std::uint32_t>(position >> 32);
  x = (x ^ (x >> 11)) * random_multipliers[1];
  x = (x ^ (x >> 15)) * random_multipliers[2];
  return static_cast<float>(x >> 8) * 0x1p-24F;
}

}  // namespace warmfuse::ir
