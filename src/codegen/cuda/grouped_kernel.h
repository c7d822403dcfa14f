#pragma once

#include <string>
#include <string_view>

#include "cache/key.h"
#include "warmfuse/dtype.h"
#include "warmfuse/shape.h"

// The kernel of a GroupedMatmul. A library's matmul needs its sizes on the host, whereas each block of this one reads
// the ends itself, so the host never waits and a graph serves every routing.
namespace warmfuse::codegen::cuda {

/// A block computes this many rows and columns of the result at a time.
inline constexpr int grouped_tile = 64;
inline constexpr int grouped_threads = 256;
inline constexpr int grouped_batch_rank = max_rank - 3;

/// The kernel's words are:
/// - the addresses of the dense result, a, b and the dense ends;
/// - whether it goes by rows, and the groups, rows, columns and depth;
/// - the tiles across one matrix, the rows of tiles for one of the batch, and all tiles;
/// - the strides in elements of a's rows and columns, and of b's groups, rows and columns;
/// - for each of `grouped_batch_rank` dimensions, from the last: its size, and the strides of a and of b.
struct GroupedSpec {
  DType dtype = DType::Float32;  ///< Of a and b.
};
inline void hash_into(cache::Hasher& hasher, const GroupedSpec& spec) { hasher.add(spec.dtype); }
std::string emit(const GroupedSpec& spec, std::string_view name);

}  // namespace warmfuse::codegen::cuda
