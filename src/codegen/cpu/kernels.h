#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <variant>

#include "codegen/cpu/target.h"
#include "codegen/loop_kernel.h"

// The kinds of CPU kernel, and how each is called. Addresses are integers, and strides are in bytes.
namespace warmfuse::codegen::cpu {

using Address = std::int64_t;

/// One per operand of a LoopKernel.
struct OperandArgs {
  Address address;
  std::int64_t row_stride;
  std::int64_t column_stride;
  std::int64_t index_stride;
};
/// `scratch` holds `stash_bytes(columns)` for each of the kernel's stashes. There is at least one row and one column.
using LoopFunction = void (*)(const OperandArgs* operands, std::int64_t rows, std::int64_t columns, void* scratch);
/// Rows of this many columns in all are worked on together, and stay in the first-level cache.
inline constexpr std::int64_t interleaved_columns = 1024;
inline constexpr std::int64_t max_interleaved_rows = 8;
/// Each row of a stash is padded to whole vectors, which have at most this many lanes, and so needs no mask.
inline constexpr std::int64_t most_lanes = 16;
constexpr std::int64_t stash_bytes(std::int64_t columns) {
  return (std::max(columns, interleaved_columns) + max_interleaved_rows * most_lanes) * 8;
}

/// On AMX, the rows and the columns of a tile, and the steps of the depth that it takes at once.
inline constexpr int amx_block = 32;

/// Multiplies strips of A by packed panels of B, a tile of registers at a time.
/// In bfloat16 it needs the target's pair dot product, the panels and A's rows hold pairs, and C is float32.
struct TileKernel {
  DType dtype;
  int rows;   ///< Of a strip.
  int width;  ///< The columns of a panel.
  /// Nonzero on AMX: the parts that A and B have been packed in, and the products of those that it adds up.
  int parts = 0;
  int products = 0;
};
/// The rows of a panel that one round of the inner loop takes.
inline constexpr int tile_unroll = 4;
/// More at once would fill the buffers through which the panels arrive.
inline constexpr std::int64_t ahead_bytes = 256;
struct TileArgs {
  Address a;
  std::int64_t a_row_stride;
  std::int64_t a_depth_stride;  ///< For pairs, half the stride from one to the next.
  std::int64_t a_strip_stride;
  Address panels;
  std::int64_t panel_stride;
  Address c;
  std::int64_t c_row_stride;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  std::int64_t accumulate;  ///< Nonzero adds to C.
  /// A list of addresses. Every `ahead_period` rounds, the `ahead_bytes` at the next of them are fetched into the
  /// second-level cache. On AMX, so many addresses are fetched in each round.
  Address ahead = 0;
  Address ahead_end = 0;
  std::int64_t ahead_period = 0;
};
using TileFunction = void (*)(const TileArgs* args);

/// Copies a matrix into panels of `width` columns, each stored row by row. bfloat16 is widened to float32,
/// unless it is paired.
struct PackKernel {
  DType dtype;
  int width;
  /// Whether the source's neighbouring elements run down its columns, and not along its rows.
  bool transposed;
  /// Whether each two rows become one, whose 32-bit elements hold the upper row's in their low half. An odd last
  /// row is paired with zeros.
  bool paired = false;
  /// Nonzero on AMX: the bfloat16 parts of each element, laid out as amx.h says, for A if `left` and else for B.
  int parts = 0;
  bool left = false;
};
/// A panel has room for a multiple of this many rows, or pairs of rows.
inline constexpr int pack_depth_multiple = 8;
struct PackArgs {
  Address source;
  std::int64_t source_stride;  ///< The one of its two strides that is not a single element.
  Address panels;
  std::int64_t panel_stride;
  std::int64_t panel_row_stride;
  std::int64_t depth;
  std::int64_t columns;
};
using PackFunction = void (*)(const PackArgs* args);

/// Some taps of a convolution with few channels in a group, along a line of channels-last pixels. The weights stay in
/// registers. They have `group` rows for each tap: in row j, channel c of the target meets channel c ^ j of the source.
struct TapKernel {
  enum class Form : std::uint8_t { SetsTarget, AddsToTarget, AddsToWeights };

  DType dtype;
  Form form;
  int taps;
  int group;  ///< Its channels: a power of two.
};
/// With more, their addresses would not fit into registers.
inline constexpr int most_taps = 9;
struct TapArgs {
  Address target;
  std::int64_t target_stride;
  std::array<Address, most_taps> sources;
  std::int64_t source_stride;
  Address weights;
  std::int64_t pixels;
  std::int64_t channels;
};
using TapFunction = void (*)(const TapArgs* args);

using Kernel = std::variant<LoopKernel, TileKernel, PackKernel, TapKernel>;

/// The kernel key: `toolchain` is the `toolchain_key` of the target.
cache::Key key_of(const Kernel& kernel, const cache::Key& toolchain);
std::string to_string(const Kernel& kernel);

/// The one function that an object file defines.
inline constexpr const char* entry_name = "warmfuse_kernel";
/// Compiles to the bytes of an object file. Thread-safe.
std::string compile(const Kernel& kernel, const Target& target);

}  // namespace warmfuse::codegen::cpu
