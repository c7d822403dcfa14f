#pragma once

#include <cstdint>
#include <string>

#include "cache/key.h"
#include "ir/attributes.h"
#include "warmfuse/dtype.h"

// The kernels that depend on nothing but a dtype. Each takes one struct of 64-bit words, in the order listed.
namespace warmfuse::codegen::cuda {

enum class FixedKind : std::uint8_t {
  /// gate, then `relay_capacity` times: to, from, bytes. Row y of the grid makes copy y, between addresses aligned to
  /// 16. With 0 bytes it stores the word `from` itself. A gate that is not 0 points to a word that must be 0.
  Relay,
  /// to, from, count, the address of a `Failure`, the address of the run's number, and the attributes of the Check.
  /// A bad element is noted, unless an earlier one was, and replaced by one that does no harm.
  Check,
  /// to, from, lines, length, stride. A thread takes a line.
  Scan,
  /// The same where the stride is 1. A block takes a line.
  LongScan,
  /// to, from, lines, length, stride, descending, order, run. If `order` is 0, `to` gets the positions in sorted runs
  /// of `run`. Otherwise `order` has such runs, and they are merged in pairs.
  Sort,
  /// batches, rows, columns, depth; and for A, B and the product: its address, and its strides in elements from one
  /// batch, row and column to the next. The product of 16-bit operands is float32.
  Matmul,
  /// to, from, rows, columns, the stride of `to`'s rows and of `from`'s columns; and for each of two batch dimensions
  /// its size, and its strides in `to` and in `from`. The other two strides are 1.
  Transpose,
};
inline constexpr int fixed_threads = 256;
/// The side of the square that a block takes at a time.
inline constexpr int matmul_tile = 16;
inline constexpr int transpose_tile = 32;
inline constexpr int relay_capacity = 64;

/// The first check that failed on a GPU.
struct Failure {
  std::uint64_t run = 0;  ///< 0 while there is none.
  std::int64_t value = 0;
  ir::attr::Check check = {};
};

struct FixedSpec {
  FixedKind kind = FixedKind::Relay;
  DType dtype = DType::Int64;
};
inline void hash_into(cache::Hasher& hasher, const FixedSpec& spec) { hasher.add(spec.kind).add(spec.dtype); }
std::string emit(const FixedSpec& spec, std::string_view name);

}  // namespace warmfuse::codegen::cuda
