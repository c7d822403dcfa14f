#include <algorithm>
#include <array>

#include "codegen/cuda/elements.h"
#include "codegen/cuda/loop_form.h"
#include "codegen/cuda/loop_steps.h"
#include "support/error.h"

namespace warmfuse::codegen::cuda {
namespace {

using ir::Op;

constexpr std::string_view reductions_source = R"(
// Combines `x` over each run of WIDTH threads, and gives all of them the same bits.
template <int WIDTH, int BLOCK, class T, class F>
DEVICE T across_threads(T x, F combine) {
  constexpr int lanes = WIDTH < 32 ? WIDTH : 32;
  UNROLL for (int step = lanes / 2; step > 0; step /= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, step));
  if constexpr (WIDTH <= 32) {
    return __shfl_sync(ALL_LANES, x, 0, lanes);
  } else {
    __shared__ T warps[BLOCK / 32];
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    const T* const own = warps + threadIdx.x / WIDTH * (WIDTH / 32);
    x = own[0];
    UNROLL for (int i = 1; i < WIDTH / 32; ++i) x = combine(x, own[i]);
    __syncthreads();
    return x;
  }
}

// Combines what the threads of a block hold for the same columns, and writes the first `count` columns to `row`.
template <int WIDTH, int BLOCK, int I, int N, class T, class F>
DEVICE void down_columns(const T (&x)[I][N], T* row, i64 count, F combine) {
  constexpr int columns = WIDTH * I * N;
  if constexpr (WIDTH == BLOCK) {
    UNROLL for (int i = 0; i < I; ++i) {
      const int column = (i * WIDTH + threadIdx.x) * N;
      UNROLL for (int e = 0; e < N; ++e) if (column < count) row[column + e] = x[i][e];
    }
  } else {
    extern __shared__ Pack<u8, 16> memory[];
    T* const parts = (T*)memory;
    UNROLL for (int i = 0; i < I; ++i) {
      UNROLL for (int e = 0; e < N; ++e) {
        parts[threadIdx.x / WIDTH * columns + (i * WIDTH + threadIdx.x % WIDTH) * N + e] = x[i][e];
      }
    }
    __syncthreads();
    for (int column = threadIdx.x; column < columns && column < count; column += BLOCK) {
      T total = parts[column];
      for (int part = 1; part < BLOCK / WIDTH; ++part) total = combine(total, parts[part * columns + column]);
      row[column] = total;
    }
    __syncthreads();
  }
}

)";

/// A value that is combined over a row, or over all that a block sees.
struct Accumulator {
  std::string name;
  Op op;
  DType dtype;
  int source;  ///< The step that it takes at each element.
  /// Whether a thread adds so many floats that it keeps their sum as a double.
  bool lengthy;

  DType kept() const { return lengthy && op == Op::Add && dtype == DType::Float32 ? DType::Float64 : dtype; }
};

std::string identity(Op op, DType dtype) { return literal(encode(identity_of(op, dtype), dtype), dtype); }

std::string combined(Op op, DType dtype, std::string a, std::string b) {
  return elementwise(op, dtype, dtype, std::array{std::move(a), std::move(b)});
}

std::string combiner(Op op, DType dtype) {
  return fmt::format("[]({0} a, {0} b) {{ return {1}; }}", value_type(dtype), combined(op, dtype, "a", "b"));
}

class LoopEmitter {
 public:
  explicit LoopEmitter(const LoopSpec& spec) : kernel_(spec.kernel), form_(spec.form), steps_(spec) {}

  std::string run(std::string_view name) {
    const int words = LoopWords(kernel_, form_).size;
    text_.line("typedef {} Index;", form_.wide ? "i64" : "int");
    text_.line("constexpr int V = {}, ITEMS = {}, ROW_THREADS = {}, THREADS = {};", form_.vector, form_.items,
               form_.row_threads, form_.threads);
    text_.line("struct Args {{ i64 count; i64 loops[{}][{}]; }};", form_.capacity, words);
    text_.open("extern \"C\" __global__ void BOUNDS {}(const __grid_constant__ Args args)", name);
    find_loop();
    if (form_.mapping == Mapping::Flat && stores(StoreKind::TotalFold).empty()) {
      // An idle thread must not even read: another may be updating a single element in place.
      text_.line("if ((Index)block * THREADS + (Index)threadIdx.x >= rows) return;");
    }
    if (!form_.gated.empty()) text_.line("const bool commit = *at<i64>(w[{}]) == 0;", LoopWords::gate);
    steps_.hoist(text_, Level::Uniform, 0);
    for (const Store* store : stores(StoreKind::TotalFold)) declare(total_of(*store));
    if (form_.mapping == Mapping::Flat) {
      walk_flat();
    } else {
      walk_rows();
    }
    for (const Store* store : stores(StoreKind::TotalFold)) {
      const Accumulator total = total_of(*store);
      text_.line("{0} = across_threads<THREADS, THREADS>({0}, {1});", total.name, combiner(total.op, total.kept()));
      text_.line("if (threadIdx.x == 0) {}[block] = {};", steps_.pointer(store->operand), total.name);
    }
    text_.close();
    return std::string(prelude()).append(reductions_source) + text_.indented();
  }

 private:
  std::vector<const Store*> stores(StoreKind kind) const {
    std::vector<const Store*> found;
    for (const Store& store : kernel_.stores) {
      if (kind_of(kernel_, store) == kind) found.push_back(&store);
    }
    return found;
  }

  /// A total needs no result per row, so it takes the elements that its Reduce step would.
  Accumulator total_of(const Store& store) const {
    const Step& step = kernel_.steps[store.value];
    return {fmt::format("total{}", store.operand), store.op, step.dtype, step.args[0], true};
  }

  void declare(const Accumulator& sum) {
    text_.line("{} {} = {};", value_type(sum.kept()), sum.name, identity(sum.op, sum.kept()));
  }

  void find_loop() {
    text_.line("int loop = 0;");
    if (form_.capacity > 1) {
      text_.open("for (int end = (int)args.count; end - loop > 1;)");
      text_.line("const int middle = (loop + end) / 2;");
      text_.line("if ((u32)args.loops[middle][{}] <= blockIdx.x) loop = middle; else end = middle;",
                 LoopWords::first_block);
      text_.close();
    }
    text_.line("const i64* const w = args.loops[loop];");
    text_.line("const u32 block = blockIdx.x - (u32)w[{}];", LoopWords::first_block);
    text_.line("const Index columns = (Index)w[{}], rows = (Index)w[{}];", LoopWords::columns, LoopWords::rows);
  }

  /// Splits `row` into the coordinates c0, c1, ...
  void locate_row() {
    for (int axis = form_.outer_rank - 1; axis >= 0; --axis) {
      const std::string rest = axis == form_.outer_rank - 1 ? "row" : fmt::format("rest{}", axis);
      if (axis == 0) return text_.line("const Index c0 = {};", rest);
      text_.line("const Index rest{0} = divide({1}, w[{2}]), c{3} = {1} - rest{0} * (Index)w[{2}];", axis - 1, rest,
                 LoopWords::divisors + axis, axis);
    }
  }

  void walk_flat() {
    text_.open("for (Index unit = (Index)block * THREADS + threadIdx.x; unit < rows; unit += (Index)w[{}] * THREADS)",
               LoopWords::blocks);
    text_.line("const Index row = {};",
               form_.outer_rank == 0 ? "0" : fmt::format("divide(unit, w[{}])", LoopWords::divisors));
    text_.line("const Index first_column = unit * V - row * columns;");
    text_.line("constexpr bool active = true;");
    emit_row();
    text_.close();
  }

  void walk_rows() {
    text_.line("const u32 chunks = (u32)w[{}], parts = (u32)w[{}];", LoopWords::chunks, LoopWords::parts);
    text_.line("const u32 part = block / chunks;");
    text_.line("const Index chunk_column = (Index)(block % chunks) * (ROW_THREADS * ITEMS * V);");
    text_.line("const Index first_column = chunk_column + threadIdx.x % ROW_THREADS * V;");
    text_.line("const Index span_row = (Index)(part / parts) * rows, part_rows = (Index)w[{}];", LoopWords::part_rows);
    text_.line("const Index first_row = span_row + (Index)(part % parts) * part_rows;");
    text_.line("const Index end_row = min(first_row + part_rows, span_row + rows);");
    const bool folds_in_registers = form_.mapping == Mapping::Tiled;
    for (const Store* store : stores(StoreKind::ColumnFold)) {
      const DType dtype = kernel_.operands[store->operand].dtype;
      text_.line("{0}* const partial{1} = {2} + (i64)part * columns;", value_type(dtype), store->operand,
                 steps_.pointer(store->operand));
      if (!folds_in_registers) continue;
      text_.line("{} fold{}[ITEMS][V];", value_type(dtype), store->operand);
      text_.line("UNROLL for (int i = 0; i < ITEMS * V; ++i) fold{}[i / V][i % V] = {};", store->operand,
                 identity(store->op, dtype));
    }
    // A bare sum needs several loads in flight. Anything more has enough to do, and would only take long to compile.
    text_.line("#pragma unroll {}", kernel_.steps.size() <= 2 && form_.items == 1 ? 4 : 1);
    text_.open("for (Index turn = first_row; turn < end_row; turn += THREADS / ROW_THREADS)");
    // Threads past the end go through the last row again without storing, as all must reach each shuffle and barrier.
    text_.line("const Index own_row = turn + threadIdx.x / ROW_THREADS, row = min(own_row, end_row - 1);");
    text_.line("const bool active = own_row < end_row;");
    emit_row();
    text_.close();
    if (!folds_in_registers) return;
    for (const Store* store : stores(StoreKind::ColumnFold)) {
      text_.line("down_columns<ROW_THREADS, THREADS>(fold{0}, partial{0} + chunk_column, columns - chunk_column, {1});",
                 store->operand, combiner(store->op, kernel_.operands[store->operand].dtype));
    }
  }

  void emit_row() {
    locate_row();
    const int last_sweep = steps_.staging().last_sweep;
    for (int sweep = 0; sweep <= last_sweep; ++sweep) {
      steps_.hoist(text_, Level::Row, sweep);
      emit_sweep(sweep);
    }
    steps_.hoist(text_, Level::Row, last_sweep + 1);
    Text once;
    for (const Store* store : stores(StoreKind::Plain)) {
      if (!is_per_element(kernel_, *store)) steps_.store_once(once, *store);
    }
    if (once.empty()) return;
    text_.open("if (active && first_column == 0)");
    text_.append(once);
    text_.close();
  }

  void emit_sweep(int number) {
    const bool in_pieces = form_.mapping == Mapping::LongRows;
    const std::vector<int>& stages = steps_.staging().stages;
    const std::vector<bool> needed = row_reductions(kernel_);
    constexpr std::string_view own = "own_";  // A thread's share of a step is called after it.
    std::vector<Accumulator> sums;
    for (int i = 0; i < std::ssize(kernel_.steps); ++i) {
      const Step& step = kernel_.steps[i];
      if (!needed[i] || stages[i] != number + 1) continue;
      declare(
          sums.emplace_back(Accumulator{fmt::format("{}v{}", own, i), step.op, step.dtype, step.args[0], in_pieces}));
    }
    const std::size_t row_sums = sums.size();
    StepWriter::Sweep sweep;
    if (in_pieces) steps_.forget_elements();
    for (const Store& store : kernel_.stores) {
      const StoreKind kind = kind_of(kernel_, store);
      if (kind == StoreKind::TotalFold) {
        if (stages[store.value] == number + 1) sums.push_back(total_of(store));
      } else if (is_per_element(kernel_, store) && stages[store.value] == number) {
        kind == StoreKind::ColumnFold ? fold_column(store, sweep) : steps_.store_elements(store, sweep);
      }
    }

    Text after;
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const Accumulator& sum = sums[i];
      const std::string part = fmt::format("{}_part{}", sum.name, number);
      const std::string value = steps_.value(sum.source, sweep);
      sweep.declarations.line("{} {} = {};", value_type(sum.dtype), part, identity(sum.op, sum.dtype));
      sweep.elements.line("{} = {};", part, combined(sum.op, sum.dtype, part, value));
      after.line("{}{} = {};", i < row_sums ? "" : "if (active) ", sum.name,
                 combined(sum.op, sum.kept(), sum.name, fmt::format("({}){}", value_type(sum.kept()), part)));
    }
    if (in_pieces) text_.open("for (Index piece = first_column; piece < columns; piece += ROW_THREADS * ITEMS * V)");
    emit_items(sweep, in_pieces ? "piece" : "first_column");
    text_.append(after);
    if (in_pieces) text_.close();
    for (const Accumulator& sum : std::span(sums).first(row_sums)) {
      text_.line("const {} {} = across_threads<ROW_THREADS, THREADS>({}, {});", value_type(sum.dtype),
                 sum.name.substr(own.size()), sum.name, combiner(sum.op, sum.kept()));
    }
  }

  void fold_column(const Store& store, StepWriter::Sweep& sweep) {
    const DType dtype = kernel_.operands[store.operand].dtype;
    const std::string value = steps_.value(store.value, sweep);
    const bool in_memory = form_.mapping == Mapping::LongRows;
    const std::string sum =
        in_memory ? fmt::format("partial{}[column + e]", store.operand) : fmt::format("fold{}[i][e]", store.operand);
    const std::string earlier =
        in_memory ? fmt::format("(row == first_row ? {} : {})", identity(store.op, dtype), sum) : sum;
    sweep.stores.line("UNROLL for (int e = 0; e < V; ++e) {} = {};", sum, combined(store.op, dtype, earlier, value));
  }

  void emit_items(const StepWriter::Sweep& sweep, std::string_view first_column) {
    const auto open_items = [&] {
      text_.open("UNROLL for (int i = 0; i < ITEMS; ++i)");
      text_.line("const Index column = {} + i * (ROW_THREADS * V);", first_column);
      if (form_.mapping != Mapping::Flat) text_.line("if (column >= columns) continue;");
    };
    text_.append(sweep.declarations);
    if (!sweep.loads.empty()) {
      open_items();
      text_.append(sweep.loads);
      text_.close();
    }
    open_items();
    text_.open("UNROLL for (int e = 0; e < V; ++e)");
    text_.append(sweep.elements);
    text_.close();
    text_.line("if (!active) continue;");
    text_.append(sweep.stores);
    text_.close();
  }

  const LoopKernel& kernel_;
  const LoopForm& form_;
  StepWriter steps_;
  Text text_;
};

}  // namespace

std::string emit(const LoopSpec& spec, std::string_view name) { return LoopEmitter(spec).run(name); }

int shared_bytes(const LoopSpec& spec) {
  const LoopForm& form = spec.form;
  std::int64_t element = 0;
  for (const Store& store : spec.kernel.stores) {
    if (kind_of(spec.kernel, store) != StoreKind::ColumnFold || form.row_threads == form.threads) continue;
    element = std::max(element, size_of(spec.kernel.operands[store.operand].dtype));
  }
  return form.threads * form.items * form.vector * static_cast<int>(element);
}

}  // namespace warmfuse::codegen::cuda
