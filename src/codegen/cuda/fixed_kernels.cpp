#include "codegen/cuda/fixed_kernels.h"

#include "codegen/cuda/elements.h"
#include "codegen/cuda/text.h"
#include "support/error.h"

namespace warmfuse::codegen::cuda {
namespace {

constexpr std::string_view common = R"(
#define KERNEL extern "C" __global__ void BOUNDS NAME(const __grid_constant__ Args a)
#define FOR_EACH(i, count) \
  for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < (count); i += (i64)gridDim.x * THREADS)
)";

constexpr std::string_view relay = R"(
struct Move { i64 to, from, bytes; };
struct Args { i64 gate; Move moves[CAPACITY]; };
KERNEL {
  if (a.gate != 0 && *at<i64>(a.gate) != 0) return;
  const Move move = a.moves[blockIdx.y];
  if (move.bytes == 0) FOR_EACH(i, 1) *at<i64>(move.to) = move.from;
  FOR_EACH(i, move.bytes / 16) at<Pack<u32, 4>>(move.to)[i] = at<Pack<u32, 4>>(move.from)[i];
  const i64 rest = move.bytes / 16 * 16;
  FOR_EACH(i, move.bytes % 16) at<u8>(move.to)[rest + i] = at<u8>(move.from)[rest + i];
}
)";

constexpr std::string_view check = R"(
struct Args { i64 to, from, count, failure, run, label, kind, bound, exempt; };
KERNEL {
  FOR_EACH(i, a.count) {
    const i64 x = at<i64>(a.from)[i];
    const bool good = a.kind == INDEX_CHECK ? (x >= 0 && x < a.bound) || x == a.exempt : x != 0;
    at<i64>(a.to)[i] = good ? x : a.kind == INDEX_CHECK ? 0 : 1;
    if (good || atomicCAS(at<u64>(a.failure), 0ull, *at<u64>(a.run)) != 0) continue;
    i64* const noted = at<i64>(a.failure);
    noted[1] = x, noted[2] = a.label, noted[3] = a.kind, noted[4] = a.bound, noted[5] = a.exempt;
  }
}
)";

constexpr std::string_view scan = R"(
struct Args { i64 to, from, lines, length, stride; };
KERNEL {
  FOR_EACH(line, a.lines) {
    const i64 first = line / a.stride * a.length * a.stride + line % a.stride;
    Sum sum = 0;
    for (i64 i = first; i < first + a.length * a.stride; i += a.stride) {
      sum += (Sum)at<T>(a.from)[i];
      at<T>(a.to)[i] = (T)sum;
    }
  }
}
)";

constexpr std::string_view long_scan = R"(
struct Args { i64 to, from, lines, length, stride; };
KERNEL {
  __shared__ Sum warps[THREADS / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (i64 line = blockIdx.x; line < a.lines; line += gridDim.x) {
    Sum carry = 0;
    for (i64 first = 0; first < a.length; first += THREADS) {
      const bool inside = first + threadIdx.x < a.length;
      const i64 i = line * a.length + first + threadIdx.x;
      Sum sum = inside ? (Sum)at<T>(a.from)[i] : 0;
      UNROLL for (int step = 1; step < 32; step *= 2) {
        const Sum earlier = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane >= step) sum += earlier;
      }
      if (lane == 31) warps[warp] = sum;
      __syncthreads();
      UNROLL for (int other = 0; other < THREADS / 32; ++other) {
        if (other == warp) sum += carry;
        carry += warps[other];
      }
      if (inside) at<T>(a.to)[i] = (T)sum;
      __syncthreads();
    }
  }
}
)";

// Each element finds its own place, so a pass needs no barrier.
constexpr std::string_view sort = R"(
struct Args { i64 to, from, lines, length, stride, descending, order, run; };
DEVICE bool less(T a, T b) { return a < b || (a == a && b != b); }
KERNEL {
  FOR_EACH(element, a.lines * a.length) {
    const i64 i = element / a.stride % a.length, first = element - i * a.stride;
    const auto key = [&](i64 position) { return at<T>(a.from)[first + position * a.stride]; };
    const auto source = [&](i64 place) { return at<i64>(a.order)[first + place * a.stride]; };
    const i64 position = a.order == 0 ? i : source(i);
    const T own = key(position);
    const auto comes_before = [&](i64 other) {
      const T x = a.descending ? own : key(other), y = a.descending ? key(other) : own;
      return other < position ? !less(y, x) : less(x, y);
    };
    const i64 start = i / a.run * a.run;
    i64 place = start;
    if (a.order == 0) {
      for (i64 other = start; other < min(start + a.run, a.length); ++other) place += comes_before(other);
    } else {
      const i64 partner = (i / a.run ^ 1) * a.run;
      i64 low = partner;
      for (i64 high = min(partner + a.run, a.length); low < high;) {
        const i64 middle = (low + high) / 2;
        if (comes_before(source(middle))) low = middle + 1; else high = middle;
      }
      place = min(start, partner) + (i - start) + (low - partner);
    }
    at<i64>(a.to)[first + place * a.stride] = position;
  }
}
)";

constexpr std::string_view matmul = R"(
struct Matrix { i64 address, batch_stride, row_stride, column_stride; };
struct Args { i64 batches, rows, columns, depth; Matrix left, right, product; };
KERNEL {
  constexpr int TILE = MATMUL_TILE;
  __shared__ T left[TILE][TILE], right[TILE][TILE];
  const int y = threadIdx.x / TILE, x = threadIdx.x % TILE;
  const i64 across = (a.columns + TILE - 1) / TILE, down = (a.rows + TILE - 1) / TILE;
  for (i64 tile = blockIdx.x; tile < a.batches * down * across; tile += gridDim.x) {
    const i64 batch = tile / across / down, row = tile / across % down * TILE + y, column = tile % across * TILE + x;
    const auto place = [&](const Matrix& m, i64 r, i64 c) {
      return batch * m.batch_stride + r * m.row_stride + c * m.column_stride;
    };
    Sum sum = 0;
    for (i64 k = 0; k < a.depth; k += TILE) {
      const bool has_left = row < a.rows && k + x < a.depth, has_right = column < a.columns && k + y < a.depth;
      left[y][x] = has_left ? value_of(at<Stored>(a.left.address)[place(a.left, row, k + x)]) : 0;
      right[y][x] = has_right ? value_of(at<Stored>(a.right.address)[place(a.right, k + y, column)]) : 0;
      __syncthreads();
      T part = 0;
      UNROLL for (int i = 0; i < TILE; ++i) part = fma(left[y][i], right[i][x], part);
      sum += part;
      __syncthreads();
    }
    if (row < a.rows && column < a.columns) at<T>(a.product.address)[place(a.product, row, column)] = (T)sum;
  }
}
)";

// The spare column puts a column of the tile in different banks.
constexpr std::string_view transpose = R"(
struct Batch { i64 size, to_stride, from_stride; };
struct Args { i64 to, from, rows, columns, to_stride, from_stride; Batch outer, inner; };
KERNEL {
  constexpr int TILE = TRANSPOSE_TILE;
  __shared__ Stored square[TILE][TILE + 1];
  const int x = threadIdx.x % TILE;
  const i64 across = (a.columns + TILE - 1) / TILE, down = (a.rows + TILE - 1) / TILE;
  for (i64 tile = blockIdx.x; tile < a.outer.size * a.inner.size * down * across; tile += gridDim.x) {
    const i64 batch = tile / across / down, row = tile / across % down * TILE, column = tile % across * TILE;
    const i64 outer = batch / a.inner.size, inner = batch % a.inner.size;
    const Stored* const from = at<Stored>(a.from) + outer * a.outer.from_stride + inner * a.inner.from_stride;
    Stored* const to = at<Stored>(a.to) + outer * a.outer.to_stride + inner * a.inner.to_stride;
    UNROLL for (int turn = 0; turn < TILE; turn += THREADS / TILE) {
      const int y = turn + threadIdx.x / TILE;
      if (column + y < a.columns && row + x < a.rows) square[y][x] = from[(column + y) * a.from_stride + row + x];
    }
    __syncthreads();
    UNROLL for (int turn = 0; turn < TILE; turn += THREADS / TILE) {
      const int y = turn + threadIdx.x / TILE;
      if (row + y < a.rows && column + x < a.columns) to[(row + y) * a.to_stride + column + x] = square[x][y];
    }
    __syncthreads();
  }
}
)";

std::string_view source_of(FixedKind kind) {
  switch (kind) {
    case FixedKind::Relay: return relay;
    case FixedKind::Check: return check;
    case FixedKind::Scan: return scan;
    case FixedKind::LongScan: return long_scan;
    case FixedKind::Sort: return sort;
    case FixedKind::Matmul: return matmul;
    case FixedKind::Transpose: return transpose;
  }
  internal_error("unknown kernel");
}

}  // namespace

std::string emit(const FixedSpec& spec, std::string_view name) {
  Text text;
  text.line("#define NAME {}", name);
  text.line("typedef {} T;", value_type(spec.dtype));
  text.line("typedef {} Stored;", memory_type(spec.dtype));
  text.line("typedef {} Sum;", is_floating(spec.dtype) ? "double" : "u64");
  text.line("DEVICE T value_of(Stored x) {{ return {}; }}", from_memory("x", spec.dtype));
  text.line("constexpr int THREADS = {}, CAPACITY = {}, INDEX_CHECK = {};", fixed_threads, relay_capacity,
            static_cast<int>(ir::attr::Check::Kind::Index));
  text.line("constexpr int MATMUL_TILE = {}, TRANSPOSE_TILE = {};", matmul_tile, transpose_tile);
  return fmt::format("{}{}{}{}", prelude(), text.indented(), common, source_of(spec.kind));
}

}  // namespace warmfuse::codegen::cuda
