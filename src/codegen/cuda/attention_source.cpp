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
  __device__ i64 address(int r) const { return operand.address + row(r) * sizeof(E); }
  template <class E>
  __device__ E read(int r, int c) const { return __ldg(at<E>(operand.address) + element(r, c)); }
};

// Starts to copy one value into shared memory; or zeros, without reading `from`.
template <class E>
DEVICE void start_copy(E* to, i64 from, bool inside) {
#if __CUDA_ARCH__ >= 800
  if constexpr (ALIGNED) {
    const u32 shared = (u32)__cvta_generic_to_shared(to), bytes = inside ? sizeof(E) : 0;
    if constexpr (sizeof(E) == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(shared), "l"(from), "r"(bytes) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                   :: "r"(shared), "l"(from), "r"(bytes), "n"(sizeof(E)) : "memory");
    }
    return;
  }
#endif
  // With one store of either value, NVRTC 12.4 and 13.0 never finish working out the pointers' address spaces.
  if (inside) *to = *at<E>(from); else *to = {};
}

// Copies tiles of ROWS rows into shared memory, with zeros past the matrix's edges. A thread keeps to its columns, so
// that each of its copies takes one addition and one comparison.
template <int ROWS, int WIDTH>
struct Fetcher {
  static constexpr int STEP = ALIGNED ? PIECE : 1, PIECES = WIDTH / STEP;
  static constexpr int ACROSS = (PIECES & -PIECES) < 32 ? PIECES & -PIECES : 32, DOWN = THREADS / ACROSS;
  typedef Pack<T, STEP> Piece;
  const int own_row = threadIdx.x / ACROSS, own_column = threadIdx.x % ACROSS * STEP;
  i64 source, stride;  // In bytes.
  int rows, columns;  // From this thread's first on.
  __device__ Fetcher(const Matrix& from, int all_rows, int width)
      : source(from.address<T>(own_row) + own_column * sizeof(T)), stride(from.operand.strides[RANK] * sizeof(T)),
        rows(all_rows - own_row), columns(width - own_column) {}

  __device__ void fetch(T* tile, int first_row) const {
    if (DOWN > ROWS && own_row >= ROWS) return;
    tile += own_row * (WIDTH + PIECE) + own_column;
    i64 row = source + first_row * stride;
#pragma unroll (ALIGNED ? 8 : 1)
    for (int r = 0; r < ROWS; r += DOWN, row += DOWN * stride) {
#pragma unroll (ALIGNED ? 4 : 1)
      for (int c = 0; c < WIDTH; c += ACROSS * STEP)
        start_copy((Piece*)(tile + r * (WIDTH + PIECE) + c), row + c * sizeof(T), r < rows - first_row && c < columns);
    }
  }
};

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
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
               "{%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE u32 pair_of(float low, float high) {
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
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
// The quick exponential is right to far more bits than 16-bit weights keep.
DEVICE R power(R x) {
  if constexpr (sizeof(T) > 2) return exp(x);
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"((float)x * 1.44269504f));
  return y;
}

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
  const Fetcher<TILE, KEY_WIDTH> other_left(Matrix(args, OWNS_KEYS ? QUERY : KEY, batch), other_rows, key_width);
  const Fetcher<TILE, VALUE_WIDTH> other_right(Matrix(args, OWNS_KEYS ? GRADIENT : VALUE, batch), other_rows, value_width);
  extern __shared__ Pack<u8, 16> memory[];
  T* const own_left = (T*)memory;
  T* const own_right = own_left + OWN * KEY_ROW;
  T* const stages = own_right + (FORWARD ? 0 : OWN * VALUE_ROW);

  // A query has three notes: its greatest score, the factor that makes its powers add up to 1, and its delta. Those of
  // the other side's queries come with each tile, in the spare piece at the end of each row.
  const Matrix statistics(args, STATISTICS, batch), deltas(args, DELTA, batch);
  const auto notes_in = [&](T* left, int row) { return (R*)(left + row * KEY_ROW + KEY_WIDTH); };
  const auto delta_in = [&](T* left, int row) {
    return sizeof(R) == 4 ? notes_in(left, row) + 2 : (R*)(left + TILE * KEY_ROW + row * VALUE_ROW + VALUE_WIDTH);
  };
  const auto fetch_other = [&](int stage, int first) {
    T* const left = stages + stage * STAGE;
    other_left.fetch(left, first);
    other_right.fetch(left + TILE * KEY_ROW, first);
    UNROLL for (int turn = 0; turn < (OWNS_KEYS ? TILE : 0); turn += THREADS) {
      const int row = turn + threadIdx.x, query = first + row;
      if (row >= TILE) continue;
      start_copy(notes_in(left, row), statistics.address<R>(query), query < queries);
      start_copy(notes_in(left, row) + 1, statistics.address<R>(query) + sizeof(R), query < queries);
      start_copy(delta_in(left, row), deltas.address<R>(query), query < queries);
      if constexpr (sizeof(R) == 4) notes_in(left, row)[3] = 0;  // So that one load may take all three.
    }
  };
  if (begin < end) {
    Fetcher<OWN, KEY_WIDTH>(Matrix(args, OWNS_KEYS ? KEY : QUERY, batch), own_rows, key_width).fetch(own_left, own_first);
    if constexpr (!FORWARD) {
      const Matrix right(args, OWNS_KEYS ? VALUE : GRADIENT, batch);
      Fetcher<OWN, VALUE_WIDTH>(right, own_rows, value_width).fetch(own_right, own_first);
    }
    fetch_other(0, begin);
  }
  struct Notes { R greatest, factor, delta; } own_notes[2] = {};
  UNROLL for (int half = 0; half < (FORWARD || OWNS_KEYS ? 0 : 2); ++half) {
    const int query = min(own_first + row_of(2 * half), queries - 1);
    const R* const noted = at<R>(statistics.address<R>(query));
    own_notes[half] = {noted[0], noted[1], deltas.read<R>(query, 0)};
  }

  const Steps steps(args, batch);
  R left_sums[KEY_PART / 8][4] = {}, right_sums[VALUE_PART / 8][4] = {};
  R greatest[2] = {LOWEST, LOWEST}, total[2] = {};
#pragma unroll 1
  for (int first = begin, stage = 0; first < end; first += TILE, stage ^= 1) {
    await_tiles();  // This tile has arrived, and every warp has finished with the one before.
    if (first + TILE < end) fetch_other(stage ^ 1, first + TILE);
    T* const left = stages + stage * STAGE;
    const T* const right = left + TILE * KEY_ROW;
    // Calls f(n, r, query, key) for each element of this lane. Past the edges, the nearest is named.
    const auto for_each = [&](auto f) {
      UNROLL for (int i = 0; i < TILE / 2; ++i) {
        const int a = min(own_first + row_of(i % 4), own_rows - 1), b = min(first + column_of(i / 4, i % 4), other_rows - 1);
        f(i / 4, i % 4, OWNS_KEYS ? b : a, OWNS_KEYS ? a : b);
      }
    };
    // Sets the elements that lie past the end, or past the diagonal. Most tiles have none, and skip this.
    const bool on_edge =
        first + TILE > other_rows || (CAUSAL && (OWNS_KEYS ? first < own_first + OWN - 1 : first + TILE - 1 > own_first));
    const auto hide = [&](R (&x)[TILE / 8][4], R value) {
      if (!on_edge) return;
      asm volatile("");  // Keeps it a branch.
      UNROLL for (int i = 0; i < TILE / 2; ++i) {
        const int own = own_first + row_of(i % 4), other = first + column_of(i / 4, i % 4);
        if (other >= other_rows || (CAUSAL && (OWNS_KEYS ? other < own : other > own))) x[i / 4][i % 4] = value;
      }
    };
    R scores[TILE / 8][4] = {};
    by_rows<KEY_WIDTH>(scores, own_left, left);

    if constexpr (FORWARD) {
      for_each([&](int n, int r, int q, int k) { scores[n][r] = steps.scores(scores[n][r], q, k); });
      hide(scores, LOWEST);
      R next[2] = {greatest[0], greatest[1]}, shift[2];
      // A NaN reaches the result through the total.
      for_each([&](int n, int r, int, int) { next[r / 2] = fmax(next[r / 2], scores[n][r]); });
      UNROLL for (int half = 0; half < 2; ++half) {
        next[half] = across_row(next[half], [](R a, R b) { return fmax(a, b); });
        shift[half] = next[half] == LOWEST ? 0 : next[half];
        const R shrink = power(greatest[half] - shift[half]);
        greatest[half] = next[half];
        total[half] *= shrink;
        UNROLL for (int i = 0; i < VALUE_PART / 4; ++i) right_sums[i / 2][2 * half + i % 2] *= shrink;
      }
      for_each([&](int n, int r, int q, int k) {
        const R p = power(scores[n][r] - shift[r / 2]);
        total[r / 2] += p;
        scores[n][r] = steps.weights(p, q, k);
      });
      if constexpr (HAS_STEPS_AFTER) hide(scores, 0);
    } else {
      R slopes[TILE / 8][4] = {};
      by_rows<VALUE_WIDTH>(slopes, own_right, right);
      for_each([&](int n, int r, int q, int k) {
        Notes notes = own_notes[r / 2];
        if constexpr (OWNS_KEYS) {
          const auto noted = *(const Pack<R, 16 / sizeof(R)>*)notes_in(left, column_of(n, r));
          notes = {noted.e[0], noted.e[1], sizeof(R) == 4 ? noted.e[8 / sizeof(R)] : *delta_in(left, column_of(n, r))};
        }
        const R p = power(steps.scores(scores[n][r], q, k) - notes.greatest) * notes.factor;
        slopes[n][r] = steps.slope(p, slopes[n][r], notes.delta, q, k);
        scores[n][r] = steps.weights(p, q, k);
      });
      hide(slopes, 0);
      if constexpr (OWNS_KEYS) hide(scores, 0);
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
