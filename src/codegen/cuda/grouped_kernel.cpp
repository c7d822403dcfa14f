#include "codegen/cuda/grouped_kernel.h"

#include "codegen/cuda/elements.h"
#include "support/error.h"

namespace warmfuse::codegen::cuda {
namespace {

// Each thread holds EACH by EACH sums, and the block passes STEP of the depth through shared memory at a time.
constexpr std::string_view grouped_source = R"(
constexpr int EACH = 4, STEP = 16, ACROSS = TILE / EACH;
static_assert(ACROSS * ACROSS == THREADS, "the threads must cover a tile");
struct Dimension { i64 size, a_stride, b_stride; };
struct Args {
  i64 c, a, b, ends, by_rows, groups, rows, columns, depth, across, down, tiles;
  i64 a_row, a_depth, b_group, b_depth, b_column;
  Dimension batch[BATCH_RANK];
};
// The padding spreads a column's stores over the banks, and keeps the rows aligned.
typedef T Panel[STEP][TILE + EACH];

// A line is a row of a or a column of b. Neighbouring threads read neighbouring elements.
DEVICE void load(Panel& panel, const Stored* from, i64 line_stride, i64 depth_stride, i64 lines, i64 depth) {
  UNROLL for (int turn = 0; turn < STEP * TILE / THREADS; ++turn) {
    const int i = turn * THREADS + threadIdx.x;
    const int line = depth_stride == 1 ? i / STEP : i % TILE, k = depth_stride == 1 ? i % STEP : i / TILE;
    panel[k][line] = line < lines && k < depth ? widen(from[line * line_stride + k * depth_stride]) : (T)0;
  }
}

extern "C" __global__ void BOUNDS NAME(const __grid_constant__ Args g) {
  __shared__ __align__(16) Panel left, right;
  const int own_row = threadIdx.x / ACROSS * EACH, own_column = threadIdx.x % ACROSS * EACH;
  for (i64 tile = blockIdx.x; tile < g.tiles; tile += gridDim.x) {
    const i64 column = tile % g.across * TILE, batch = tile / g.across / g.down;
    i64 band = tile / g.across % g.down;
    const i64* const ends = at<i64>(g.ends) + batch * g.groups;
    // Offsets and not pointers: NVRTC 13 never finishes a loop that moves those on.
    i64 a = 0, b = column * g.b_column, rest = batch;
    UNROLL for (int axis = 0; axis < BATCH_RANK; ++axis) {
      const i64 position = rest % g.batch[axis].size;
      a += position * g.batch[axis].a_stride;
      b += position * g.batch[axis].b_stride;
      rest /= g.batch[axis].size;
    }

    i64 row, rows, depth, matrix;
    if (g.by_rows) {
      // Each group starts a new row of tiles. The rows in no group count as a last one, which has no depth.
      i64 group = 0, start = 0, end = 0;
      for (; group <= g.groups; ++group, start = end) {
        end = group == g.groups ? g.rows : min(max(ends[group], start), g.rows);
        const i64 bands = (end - start + TILE - 1) / TILE;
        if (band < bands) break;
        band -= bands;
      }
      if (group > g.groups) continue;
      row = start + band * TILE, rows = end - row, depth = group < g.groups ? g.depth : 0, matrix = batch;
      b += group * g.b_group;
    } else {
      const i64 bands = g.down / g.groups, group = band / bands;
      const i64 start = group == 0 ? 0 : min(max(ends[group - 1], 0ll), g.depth);
      row = band % bands * TILE, rows = g.rows - row, matrix = batch * g.groups + group;
      depth = min(max(ends[group], start), g.depth) - start;
      a += start * g.a_depth;
      b += start * g.b_depth;
    }
    a += row * g.a_row;

    T sums[EACH][EACH] = {};
    for (i64 done = 0; done < depth; done += STEP) {
      load(left, at<Stored>(g.a) + a + done * g.a_depth, g.a_row, g.a_depth, rows, depth - done);
      load(right, at<Stored>(g.b) + b + done * g.b_depth, g.b_column, g.b_depth, g.columns - column, depth - done);
      __syncthreads();
      UNROLL for (int k = 0; k < STEP; ++k) {
        const Pack<T, EACH> x = *(const Pack<T, EACH>*)&left[k][own_row];
        const Pack<T, EACH> y = *(const Pack<T, EACH>*)&right[k][own_column];
        UNROLL for (int i = 0; i < EACH; ++i) {
          UNROLL for (int j = 0; j < EACH; ++j) sums[i][j] = fma(x.e[i], y.e[j], sums[i][j]);
        }
      }
      __syncthreads();
    }
    T* const c = at<T>(g.c) + (matrix * g.rows + row + own_row) * g.columns + column + own_column;
    UNROLL for (int i = 0; i < EACH; ++i) {
      UNROLL for (int j = 0; j < EACH; ++j) {
        if (own_row + i < rows && column + own_column + j < g.columns) c[i * g.columns + j] = sums[i][j];
      }
    }
  }
}
)";

}  // namespace

std::string emit(const GroupedSpec& spec, std::string_view name) {
  return fmt::format(
      "{}#define NAME {}\ntypedef {} T;\ntypedef {} Stored;\nDEVICE T widen(Stored x) {{ return {}; }}\n"
      "constexpr int THREADS = {}, TILE = {}, BATCH_RANK = {};{}",
      prelude(), name, value_type(spec.dtype), memory_type(spec.dtype), from_memory("x", spec.dtype), grouped_threads,
      grouped_tile, grouped_batch_rank, grouped_source);
}

}  // namespace warmfuse::codegen::cuda
