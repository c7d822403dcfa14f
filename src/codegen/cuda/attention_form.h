#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cache/key.h"
#include "ir/attention.h"
#include "support/element.h"

// Attention on a GPU. A block keeps a tile of its own rows in shared memory, 16 for each warp, and streams the other
// side's past them. No pass adds to memory, so the bits are the same from run to run.
namespace warmfuse::codegen::cuda {

enum class AttentionPass : std::uint8_t {
  Forward,  ///< Owns queries. Writes the result, and the statistics as its second result.
  Queries,  ///< Owns queries, and writes their gradient.
  Keys,     ///< Owns keys. Writes their gradient, and the values' as its second result.
};

struct AttentionSide {
  enum class Kind : std::uint8_t { Constant, Uniform, Memory, Position, Random };
  Kind kind = Kind::Constant;
  DType dtype = DType::Float32;
  Bits bits = 0;
};

struct AttentionTiling {
  int warps = 0;
  int tile = 0;  ///< The rows of the other side that are in shared memory at a time, twice over.
  /// Padded with zeros.
  int key_width = 0;
  int value_width = 0;
  /// The blocks that share a tile's result by columns, as one would run out of registers.
  int splits = 0;
  int shared_bytes = 0;
};
/// Empty if the heads are too wide for the shared memory.
std::optional<AttentionTiling> choose_tiling(AttentionPass pass, DType dtype, std::int64_t key_width,
                                             std::int64_t value_width, bool tensor_cores, int most_shared_bytes);

struct AttentionSpec {
  AttentionPass pass = AttentionPass::Forward;
  ir::AttentionForm form;
  DType dtype = DType::Float32;  ///< Of query, key and value.
  std::vector<AttentionSide> sides;
  AttentionTiling tiling;
  int batch_rank = 0;
  /// Whether every row of every matrix is a whole number of aligned 16-byte pieces.
  bool aligned = false;
  /// For 16 bits from sm_80 on. Otherwise the same fragments are computed with plain FMAs.
  bool tensor_cores = false;
};
/// Its tiling with twice the warps, and with half the tile, where those fit.
std::vector<AttentionTiling> other_tilings(const AttentionSpec& spec, int most_shared_bytes);
void hash_into(cache::Hasher& hasher, const AttentionSpec& spec);
std::string emit(const AttentionSpec& spec, std::string_view name);

/// The kernel's words are the numbers of queries and keys, the widths of a key and a value, the batch's sizes, and then
/// for each operand: its address, the address of its random key, and its strides in elements. The operands are those
/// of AttentionGradient up to its sides, two results, and the sides. An address of 0 leaves a result out.
inline constexpr int attention_first_result = ir::AttentionOperand::delta + 1;
inline constexpr int attention_first_side = attention_first_result + 2;

}  // namespace warmfuse::codegen::cuda
