#include "codegen/cuda/attention_source.h"

namespace warmfuse::codegen::cuda::attention_source {

const std::string_view memory = R"(
constexpr int THREADS = 32 * WARPS, OWN = 16 * WARPS, PIECE = 16 / sizeof(T);
struct Operand { i64 address, key, strides[RANK + 2]; };
struct Args { i64 queries, keys, key_width, value_width, sizes[RANK + 1]; Operand operands[OPERANDS]; };

// One matrix of a batch, in elements from the operand's first.
struct Matrix {
  const Operand& operand;
  i64 first;
  __device__ Matrix(const Args& args, int number, u32 batch) : operand(args.operands[number]), first(0) {
    UNROLL for (int axis = RANK - 1; axis >= 0; --axis) {
      first += batch % (u32)args.sizes[axis] * operand.strides[axis];
      batch /= (u32)args.sizes[axis];
    }
  }
  __device__ i64 row(int r) const { return first + r * operand.strides[RANK]; }
  __device__ i64 element(int r, int c) const { return row(r) + c * operand.strides[RANK + 1]; }
  template <class E>
  __device__ E read(int r, int c) const { return __ldg(at<E>(operand.address) + element(r, c)); }
};

// Starts to copy ROWS rows into shared memory, with zeros past the matrix's edges.
template <int ROWS, int WIDTH>
DEVICE void fetch(T* tile, const Matrix& from, int first_row, int rows, int width) {
  constexpr int step = ALIGNED ? PIECE : 1;
  for (int i = threadIdx.x; i < ROWS * WIDTH / step; i += THREADS) {
    const int r = i / (WIDTH / step), c = i % (WIDTH / step) * step;
    Pack<T, step>* const to = (Pack<T, step>*)(tile + r * (WIDTH + PIECE) + c);
    if (first_row + r >= rows || c >= width) {
      *to = {};
      continue;
    }
    const T* const source = at<T>(from.operand.address) + from.row(first_row + r) + c;
#if __CUDA_ARCH__ >= 800
    if constexpr (ALIGNED) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   :: "r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(source)) : "memory");
      continue;
    }
#endif
    *to = *(const Pack<T, step>*)source;
  }
}

DEVICE void await_tiles() {
#if __CUDA_ARCH__ >= 800
  if constexpr (ALIGNED) asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// A warp holds 16 rows by 8 N columns as the accumulators of mma.m16n8k16 do: x[n][r] of a lane is the element in
// row lane / 4 + 8 (r / 2) and column 8 n + 2 (lane % 4) + r % 2.
DEVICE int row_of(int r) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + r / 2 * 8; }
DEVICE int column_of(int n, int r) { return 8 * n + threadIdx.x % 4 * 2 + r % 2; }

template <int N>
DEVICE void write(const R (&x)[N][4], const Matrix& to, int first_row, int rows, int first_column, int width) {
  if (to.operand.address == 0) return;
  UNROLL for (int r = 0; r < 4; ++r) {
    if (first_row + row_of(r) >= rows) continue;
    R* const row = at<R>(to.operand.address) + to.row(first_row + row_of(r)) + first_column;
    UNROLL for (int n = 0; n < N; ++n) if (first_column + column_of(n, r) < width) row[column_of(n, r)] = x[n][r];
  }
}
)";

// The fragments are those of the PTX manual's section on mma.m16n8k16. The four registers of A hold rows 0-7 and 8-15
// of columns 0-7, and then of columns 8-15; the two of B hold rows 0-7 and 8-15. ldmatrix takes the rows of its four
// matrices from four runs of eight lanes.
const std::string_view tensor_core_products = R"(
template <bool TRANSPOSE>
DEVICE void load_fragments(u32 (&x)[4], const T* row) {
  const u32 address = (u32)__cvta_generic_to_shared(row);
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
  }
}

DEVICE void multiply(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
               "{%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE u32 pair_of(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// c += own times the transpose of other.
template <int WIDTH>
DEVICE void by_rows(R (&c)[TILE / 8][4], const T* own, const T* other) {
  const int lane = threadIdx.x % 32;
  own += (threadIdx.x / 32 * 16 + lane % 16) * (WIDTH + PIECE) + lane / 16 * 8;
  other += (lane % 8 + lane / 16 * 8) * (WIDTH + PIECE) + lane / 8 % 2 * 8;
  UNROLL for (int k = 0; k < WIDTH; k += 16) {
    u32 a[4], b[4];
    load_fragments<false>(a, own + k);
    UNROLL for (int n = 0; n < TILE / 8; n += 2) {
      load_fragments<false>(b, other + 8 * n * (WIDTH + PIECE) + k);
      multiply(c[n], a, b[0], b[1]);
      multiply(c[n + 1], a, b[2], b[3]);
    }
  }
}

// c += weights times the first 8 N columns of other.
template <int WIDTH, int N>
DEVICE void by_columns(R (&c)[N][4], const R (&weights)[TILE / 8][4], const T* other) {
  const int lane = threadIdx.x % 32;
  other += lane % 16 * (WIDTH + PIECE) + lane / 16 * 8;
  UNROLL for (int k = 0; k < TILE / 8; k += 2) {
    const u32 a[4] = {pair_of(weights[k][0], weights[k][1]), pair_of(weights[k][2], weights[k][3]),
                      pair_of(weights[k + 1][0], weights[k + 1][1]), pair_of(weights[k + 1][2], weights[k + 1][3])};
    UNROLL for (int n = 0; n < N; n += 2) {
      u32 b[4];
      load_fragments<true>(b, other + 8 * k * (WIDTH + PIECE) + 8 * n);
      multiply(c[n], a, b[0], b[1]);
      multiply(c[n + 1], a, b[2], b[3]);
    }
  }
}
)";

const std::string_view plain_products = R"(
// c += own times the transpose of other.
template <int WIDTH>
DEVICE void by_rows(R (&c)[TILE / 8][4], const T* own, const T* other) {
  typedef Pack<T, PIECE> Piece;
#pragma unroll 1
  for (int k = 0; k < WIDTH; k += PIECE) {
    const Piece upper = *(const Piece*)(own + row_of(0) * (WIDTH + PIECE) + k);
    const Piece lower = *(const Piece*)(own + row_of(2) * (WIDTH + PIECE) + k);
    UNROLL for (int i = 0; i < TILE / 4; ++i) {
      const int n = i / 2, r = i % 2;
      const Piece b = *(const Piece*)(other + column_of(n, r) * (WIDTH + PIECE) + k);
      UNROLL for (int e = 0; e < PIECE; ++e) {
        c[n][r] = fma(real(upper.e[e]), real(b.e[e]), c[n][r]);
        c[n][r + 2] = fma(real(lower.e[e]), real(b.e[e]), c[n][r + 2]);
      }
    }
  }
}

// c += weights times the first 8 N columns of other. Each of a row's four lanes in turn shows its weights.
template <int WIDTH, int N>
DEVICE void by_columns(R (&c)[N][4], const R (&weights)[TILE / 8][4], const T* other) {
#pragma unroll 1
  for (int lane = 0; lane < 4; ++lane) {
    UNROLL for (int i = 0; i < TILE / 4; ++i) {
      const R upper = __shfl_sync(ALL_LANES, rounded(weights[i / 2][i % 2]), lane, 4);
      const R lower = __shfl_sync(ALL_LANES, rounded(weights[i / 2][i % 2 + 2]), lane, 4);
      const T* const row = other + (i / 2 * 8 + 2 * lane + i % 2) * (WIDTH + PIECE);
      UNROLL for (int n = 0; n < N; ++n) {
        const Pack<T, 2> b = *(const Pack<T, 2>*)(row + column_of(n, 0));
        UNROLL for (int r = 0; r < 4; ++r) c[n][r] = fma(r < 2 ? upper : lower, real(b.e[r % 2]), c[n][r]);
      }
    }
  }
}
)";

const std::string_view passes = R"(
template <class F>
DEVICE R across_row(R x, F combine) {
  x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE void attend(const Args& args) {
  constexpr bool FORWARD = PASS == 0, OWNS_KEYS = PASS == 2;
  constexpr int KEY_ROW = KEY_WIDTH + PIECE, VALUE_ROW = VALUE_WIDTH + PIECE, STAGE = TILE * (KEY_ROW + VALUE_ROW);
  constexpr int KEY_PART = KEY_WIDTH / SPLITS, VALUE_PART = VALUE_WIDTH / SPLITS;
  const int queries = args.queries, keys = args.keys, key_width = args.key_width, value_width = args.value_width;
  const int own_rows = OWNS_KEYS ? keys : queries, other_rows = OWNS_KEYS ? queries : keys;

  // Under a causal mask the tiles with the most work start first.
  const u32 batches = (u32)args.sizes[RANK], split = blockIdx.x % SPLITS, batch = blockIdx.x / SPLITS % batches;
  const int tile = blockIdx.x / SPLITS / batches;
  const int own_first = (OWNS_KEYS ? tile : (own_rows - 1) / OWN - tile) * OWN;
  const int begin = CAUSAL && OWNS_KEYS ? own_first : 0;
  const int end = CAUSAL && !OWNS_KEYS ? min(keys, own_first + OWN) : other_rows;

  // The left matrices are the queries and keys, and the right ones the gradient and the values.
  const Matrix other_left(args, OWNS_KEYS ? QUERY : KEY, batch), other_right(args, OWNS_KEYS ? GRADIENT : VALUE, batch);
  extern __shared__ Pack<u8, 16> memory[];
  T* const own_left = (T*)memory;
  T* const own_right = own_left + OWN * KEY_ROW;
  T* const stages = own_right + (FORWARD ? 0 : OWN * VALUE_ROW);
  const auto fetch_other = [&](int stage, int first) {
    fetch<TILE, KEY_WIDTH>(stages + stage * STAGE, other_left, first, other_rows, key_width);
    fetch<TILE, VALUE_WIDTH>(stages + stage * STAGE + TILE * KEY_ROW, other_right, first, other_rows, value_width);
  };
  if (begin < end) {
    fetch<OWN, KEY_WIDTH>(own_left, Matrix(args, OWNS_KEYS ? KEY : QUERY, batch), own_first, own_rows, key_width);
    if constexpr (!FORWARD) {
      const Matrix right(args, OWNS_KEYS ? VALUE : GRADIENT, batch);
      fetch<OWN, VALUE_WIDTH>(own_right, right, own_first, own_rows, value_width);
    }
    fetch_other(0, begin);
  }

  const Steps steps(args, batch);
  const Matrix statistics(args, STATISTICS, batch), deltas(args, DELTA, batch);
  R left_sums[KEY_PART / 8][4] = {}, right_sums[VALUE_PART / 8][4] = {};
  R greatest[2] = {LOWEST, LOWEST}, total[2] = {};
#pragma unroll 1
  for (int first = begin, stage = 0; first < end; first += TILE, stage ^= 1) {
    await_tiles();  // This tile has arrived, and every warp has finished with the one before.
    if (first + TILE < end) fetch_other(stage ^ 1, first + TILE);
    const T* const left = stages + stage * STAGE;
    const T* const right = left + TILE * KEY_ROW;
    // Calls f(n, r, query, key, inside) for each element of this lane. Past the edges, the nearest is named.
    const auto for_each = [&](auto f) {
      UNROLL for (int i = 0; i < TILE / 2; ++i) {
        const int own = own_first + row_of(i % 4), other = first + column_of(i / 4, i % 4);
        const int a = min(own, own_rows - 1), b = min(other, other_rows - 1);
        f(i / 4, i % 4, OWNS_KEYS ? b : a, OWNS_KEYS ? a : b, other < other_rows);
      }
    };
    R scores[TILE / 8][4] = {};
    by_rows<KEY_WIDTH>(scores, own_left, left);

    if constexpr (FORWARD) {
      R next[2] = {greatest[0], greatest[1]}, shift[2];
      for_each([&](int n, int r, int q, int k, bool inside) {
        scores[n][r] = inside ? steps.scores(scores[n][r], q, k) : LOWEST;
        next[r / 2] = fmax(next[r / 2], scores[n][r]);  // A NaN reaches the result through the total.
      });
      UNROLL for (int half = 0; half < 2; ++half) {
        next[half] = across_row(next[half], [](R a, R b) { return fmax(a, b); });
        shift[half] = next[half] == LOWEST ? 0 : next[half];
        const R shrink = power(greatest[half] - shift[half]);
        greatest[half] = next[half];
        total[half] *= shrink;
        UNROLL for (int i = 0; i < VALUE_PART / 4; ++i) right_sums[i / 2][2 * half + i % 2] *= shrink;
      }
      for_each([&](int n, int r, int q, int k, bool inside) {
        const R p = power(scores[n][r] - shift[r / 2]);
        total[r / 2] += p;
        scores[n][r] = inside ? steps.weights(p, q, k) : 0;
      });
    } else {
      R slopes[TILE / 8][4] = {};
      by_rows<VALUE_WIDTH>(slopes, own_right, right);
      for_each([&](int n, int r, int q, int k, bool inside) {
        const R* const noted = at<R>(statistics.operand.address) + statistics.row(q);
        const R p = power(steps.scores(scores[n][r], q, k) - __ldg(noted)) * __ldg(noted + 1);
        slopes[n][r] = inside ? steps.slope(p, slopes[n][r], deltas.read<R>(q, 0), q, k) : 0;
        scores[n][r] = inside ? steps.weights(p, q, k) : 0;
      });
      by_columns<KEY_WIDTH>(left_sums, slopes, left + split * KEY_PART);
    }
    if constexpr (FORWARD || OWNS_KEYS) by_columns<VALUE_WIDTH>(right_sums, scores, right + split * VALUE_PART);
  }

  const Matrix first_result(args, RESULTS, batch), second_result(args, RESULTS + 1, batch);
  if constexpr (FORWARD) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const R sum = across_row(total[half], [](R a, R b) { return a + b; });
      const R factor = ZERO_EMPTY_ROWS && sum == 0 ? 1 : 1 / sum;
      UNROLL for (int i = 0; i < VALUE_PART / 4; ++i) right_sums[i / 2][2 * half + i % 2] *= factor;
      const int query = own_first + row_of(2 * half);
      if (second_result.operand.address == 0 || split != 0 || threadIdx.x % 4 != 0 || query >= queries) continue;
      R* const noted = at<R>(second_result.operand.address) + second_result.row(query);
      noted[0] = greatest[half] == LOWEST ? 0 : greatest[half];
      noted[1] = factor;
    }
    write(right_sums, first_result, own_first, own_rows, split * VALUE_PART, value_width);
  } else {
    write(left_sums, first_result, own_first, own_rows, split * KEY_PART, key_width);
    if constexpr (OWNS_KEYS) write(right_sums, second_result, own_first, own_rows, split * VALUE_PART, value_width);
  }
}

)";

}  // namespace warmfuse::codegen::cuda::attention_source
