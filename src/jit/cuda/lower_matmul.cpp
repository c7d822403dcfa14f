#include <algorithm>
#include <span>

#include "codegen/lower.h"
#include "jit/cuda/epilogues.h"
#include "jit/cuda/gemm.h"
#include "jit/cuda/lowering.h"
#include "jit/cuda/matmul_ways.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/log.h"
#include "support/settings.h"

namespace warmfuse::exec::cuda {
namespace {

using codegen::Step;
using codegen::Store;
using ir::Id;

/// Empty if the library has no way to say it: it knows one stride for the batch, and no negative or overlapping rows.
std::optional<Matrix> as_matrix(Place place, DType dtype, const Shape& shape, const Shape& strides) {
  const int last = shape.size() - 1;
  const ir::Runs batch = ir::collapse(shape.with(last, 1).with(last - 1, 1), strides);
  if (batch.sizes.size() > 1 || (!batch.strides.empty() && batch.strides[0] < 0)) return std::nullopt;
  for (const bool transposed : {false, true}) {
    const int inner = transposed ? last - 1 : last;
    const int outer = transposed ? last : last - 1;
    const std::int64_t stride = shape[outer] == 1 ? shape[inner] : strides[outer];
    if ((shape[inner] > 1 && strides[inner] != 1) || stride < shape[inner]) continue;
    return Matrix{place, dtype, stride, batch.strides.empty() ? 0 : batch.strides[0], transposed};
  }
  return std::nullopt;
}

bool suits_epilogue(const Matrix& aux) { return aux.stride % 8 == 0 && aux.place.offset % gpu_input_alignment == 0; }

/// Drops the steps and operands that no store needs.
PlacedLoop pruned(const PlacedLoop& whole) {
  const codegen::LoopKernel& kernel = whole.loop.kernel;
  PlacedLoop rest{.loop = {.kernel = {}, .dims = whole.loop.dims, .bindings = {}, .fold_rows = 0}, .bases = {}};
  const auto keep_operand = [&](int operand) {
    rest.loop.kernel.operands.push_back(kernel.operands[operand]);
    rest.loop.bindings.push_back(whole.loop.bindings[operand]);
    rest.bases.push_back(whole.bases[operand]);
    if (whole.loop.bindings[operand].folded) rest.loop.fold_rows = whole.loop.fold_rows;
    return static_cast<int>(rest.bases.size()) - 1;
  };
  const std::vector<bool> needed = needed_steps(kernel, {});
  std::vector<int> renamed(needed.size());
  for (std::size_t id = 0; id < needed.size(); ++id) {
    if (!needed[id]) continue;
    renamed[id] = static_cast<int>(rest.loop.kernel.steps.size());
    Step& step = rest.loop.kernel.steps.emplace_back(kernel.steps[id]);
    for (int& arg : step.args) arg = renamed[arg];
    if (step.operand >= 0) step.operand = keep_operand(step.operand);
  }
  for (const Store& store : kernel.stores) {
    rest.loop.kernel.stores.push_back(
        {.operand = keep_operand(store.operand), .value = renamed[store.value], .op = store.op});
  }
  return rest;
}

/// Gives cuBLASLt the largest part of the epilogue that it accepts, and a generated kernel the rest.
class MatmulLowering {
 public:
  MatmulLowering(Lowering& lowering, Id id, const codegen::Loop& epilogue)
      : lowering_(lowering),
        id_(id),
        node_(lowering.program[id]),
        dims_(node_.shape),
        whole_(lowering.place(epilogue)) {
    const int rank = dims_.size();
    product_ = {.batches = dims_.product(0, rank - 2),
                .rows = dims_[rank - 2],
                .columns = dims_.back(),
                .depth = lowering.program[node_.inputs[0]].shape.back(),
                .a = {},
                .b = {}};
    product_.a = operand(node_.inputs[0]);
    product_.b = operand(node_.inputs[1]);
    const Float32MatmulPrecision precision = passes::precision_of(lowering_.planned.building.disabled);
    product_.tf32 =
        product_.a.dtype == DType::Float32 && (settings().cuda_tf32 || precision != Float32MatmulPrecision::Highest);
    if (lowering.schedule.stored[id]) {
      const int stored =
          whole_.add_operand(node_.dtype, lowering.place_of({.base = id}), ir::dense_strides(dims_), true);
      whole_.loop.kernel.stores.push_back({.operand = stored, .value = 0});
    }
  }

  void run() {
    // The library's epilogues are not to be trusted at size 1, and would need strides of their own for a batch.
    const bool epilogues = settings().cuda_epilogues && product_.batches == 1 && node_.dtype != DType::Float64 &&
                           std::min({product_.rows, product_.columns, product_.depth}) > 1;
    const std::vector<LibraryPart> all = library_parts(whole_.loop, product_.a.dtype);
    for (std::span parts(all); !parts.empty(); parts = parts.subspan(1)) {
      if (!epilogues && (parts[0].activation != Activation::None || parts[0].bias >= 0)) continue;
      if ((epilogues && attempt(parts, true)) || attempt(parts, false)) return;
    }
    without_library();
  }

 private:
  /// One way to split the work.
  struct Split {
    GemmProblem problem;
    PlacedLoop rest;
    std::vector<PlacedLoop> before = {};
    std::optional<codegen::OperandSum> sum = {};  ///< If it is left to a generated kernel.
    Id result = ir::no_id;                        ///< The node that the library writes, if it writes all of one.
  };

  /// A loop that copies a strided value, converted, to dense scratch memory at `to`.
  static PlacedLoop copy_loop(Place from, DType from_dtype, Shape shape, Shape strides, Place to, DType to_dtype) {
    PlacedLoop copy;
    copy.loop.dims = shape;
    std::vector<Step>& steps = copy.loop.kernel.steps;
    steps.push_back(
        {.kind = Step::Kind::Load, .dtype = from_dtype, .operand = copy.add_operand(from_dtype, from, strides, false)});
    if (from_dtype != to_dtype)
      steps.push_back({.kind = Step::Kind::Compute, .dtype = to_dtype, .op = ir::Op::Cast, .args = {0}});
    copy.loop.kernel.stores = {{.operand = copy.add_operand(to_dtype, to, ir::dense_strides(shape), true),
                                .value = static_cast<int>(steps.size()) - 1}};
    return copy;
  }

  Matrix dense_scratch(DType dtype, const Shape& shape) {
    return as_matrix(lowering_.scratch(shape.numel() * size_of(dtype)), dtype, shape, ir::dense_strides(shape)).value();
  }

  Matrix operand(Id id) {
    const ir::Node& node = lowering_.program[id];
    const ir::Layout& layout = lowering_.schedule.placement.layout(id);
    const Place place = lowering_.place_of(layout);
    const std::optional<Matrix> matrix = as_matrix(place, node.dtype, node.shape, layout.strides);
    if (matrix && (library_can_step_over(*matrix) || ir::is_dense(node.shape, layout.strides))) return *matrix;
    const Matrix copy = dense_scratch(node.dtype, node.shape);
    lower_loops(lowering_, {copy_loop(place, node.dtype, node.shape, layout.strides, copy.place, node.dtype)});
    return copy;
  }

  Place place_of(int operand) const {
    return whole_.bases[operand] +
           whole_.loop.bindings[operand].layout.offset * size_of(whole_.loop.kernel.operands[operand].dtype);
  }

  /// An operand of the epilogue, if the library can take its rows.
  std::optional<Matrix> rows_of(int operand) const {
    const std::optional<Matrix> matrix = as_matrix(place_of(operand), whole_.loop.kernel.operands[operand].dtype, dims_,
                                                   whole_.loop.bindings[operand].layout.strides);
    // The batches of a result must lie apart, which is plain only if each follows the last.
    const bool apart = matrix && (product_.batches == 1 || matrix->batch_stride >= product_.rows * matrix->stride);
    return apart && !matrix->transposed && library_can_step_over(*matrix) ? matrix : std::nullopt;
  }

  /// Has the library write a step: to where the loop would store it, or else to scratch memory. The rest loads it.
  Matrix take_over(Split& split, int step) {
    codegen::LoopKernel& kernel = split.rest.loop.kernel;
    const DType dtype = kernel.steps[step].dtype;
    const auto store = std::ranges::find_if(kernel.stores, [&](const Store& each) {
      return each.value == step && each.op == ir::Op::Copy && rows_of(each.operand);
    });
    const bool direct = store != kernel.stores.end();
    const Matrix matrix = direct ? rows_of(store->operand).value() : dense_scratch(dtype, dims_);
    const Shape strides = direct ? whole_.loop.bindings[store->operand].layout.strides : ir::dense_strides(dims_);
    const std::int64_t offset = direct ? whole_.loop.bindings[store->operand].layout.offset : 0;
    split.result = direct ? whole_.loop.bindings[store->operand].layout.base : ir::no_id;
    if (direct) kernel.stores.erase(store);
    const int loaded = split.rest.add_operand(dtype, matrix.place + -offset * size_of(dtype), strides, false);
    split.rest.loop.bindings[loaded].layout.offset = offset;
    kernel.steps[step] = {.kind = Step::Kind::Load, .dtype = dtype, .operand = loaded};
    return matrix;
  }

  /// The library takes a bias in the result's dtype, so it must lose nothing in that.
  std::optional<Place> bias_for(Split& split, int operand) {
    const DType dtype = whole_.loop.kernel.operands[operand].dtype;
    const DType wanted = split.problem.d.dtype;
    const codegen::Binding& binding = whole_.loop.bindings[operand];
    const Place place = place_of(operand);
    if (dtype == wanted && binding.layout.strides.back() == 1 && place.offset % gpu_input_alignment == 0) return place;
    const ir::Node& source = lowering_.program[binding.layout.base];
    if (dtype != wanted && (source.op != ir::Op::Cast || lowering_.program[source.inputs[0]].dtype != wanted))
      return std::nullopt;
    const Place copy = lowering_.scratch(product_.columns * size_of(wanted));
    split.before.push_back(
        copy_loop(place, dtype, {1, product_.columns}, {0, binding.layout.strides.back()}, copy, wanted));
    return copy;
  }

  /// Has the library write a bias gradient: that of an activation's gradient, or of an operand.
  bool take_sum(Split& split, const LibraryPart& part) const {
    GemmProblem& problem = split.problem;
    if (problem.d.dtype != node_.dtype || part.bias >= 0) return false;
    if (part.input >= 0) {
      std::vector<Store>& stores = split.rest.loop.kernel.stores;
      const auto sum = std::ranges::find_if(
          stores, [&](const Store& store) { return store.value == part.result && store.op == ir::Op::Add; });
      if (sum == stores.end()) return false;
      problem.bias = place_of(sum->operand);
      problem.epilogue =
          part.activation == Activation::GeluGradient ? CUBLASLT_EPILOGUE_DGELU_BGRAD : CUBLASLT_EPILOGUE_DRELU_BGRAD;
      stores.erase(sum);
      return true;
    }
    if (part.activation != Activation::None || !split.sum) return false;
    const codegen::OperandSum sum = *split.sum;
    if (sum.operand == 0 ? !problem.a.transposed : problem.b.transposed) return false;
    problem.bias = lowering_.place_of({.base = sum.result});
    problem.epilogue = sum.operand == 0 ? CUBLASLT_EPILOGUE_BGRADB : CUBLASLT_EPILOGUE_BGRADA;
    split.sum.reset();
    return true;
  }

  /// Makes the earlier matmul whose ReLU wrote exactly this operand write its mask too.
  std::optional<Matrix> mask_of(int operand) {
    const auto found = lowering_.rectified.find(whole_.loop.bindings[operand].layout.base);
    const std::optional<Matrix> read = rows_of(operand);
    if (found == lowering_.rectified.end() || !read) return std::nullopt;
    GemmProblem problem = static_cast<const Gemm&>(*lowering_.launches[found->second]).problem();
    if (problem.rows != product_.rows || problem.columns != product_.columns || problem.d.stride != read->stride ||
        problem.d.place.offset != read->place.offset) {
      return std::nullopt;
    }
    if (problem.aux) return problem.aux;
    const std::int64_t bits = round_up(problem.columns, 128);
    problem.aux =
        Matrix{.place = lowering_.lasting_scratch(problem.rows * bits / 8), .dtype = DType::UInt8, .stride = bits};
    problem.epilogue = problem.bias ? CUBLASLT_EPILOGUE_RELU_AUX_BIAS : CUBLASLT_EPILOGUE_RELU_AUX;
    // It has no twin, as only the library writes a mask.
    const Written result{problem.d.place, problem.d.dtype, {problem.rows, problem.columns}, {problem.d.stride, 1}};
    const MatmulDivision masking{.before = {}, .problem = problem, .after = {}};
    if (lowering_.choose_again(found->second, matmul_choice(lowering_.gpu, {masking}, {result}))) return problem.aux;
    lowering_.rectified.erase(found);
    return std::nullopt;
  }

  static cublasLtEpilogue_t epilogue_of(const LibraryPart& part) {
    int forward = part.bias >= 0 ? CUBLASLT_EPILOGUE_BIAS : 0;
    switch (part.activation) {
      case Activation::ReluGradient: return CUBLASLT_EPILOGUE_DRELU;
      case Activation::GeluGradient: return CUBLASLT_EPILOGUE_DGELU;
      case Activation::Relu: forward |= CUBLASLT_EPILOGUE_RELU; break;
      case Activation::Gelu: forward |= part.saved >= 0 ? CUBLASLT_EPILOGUE_GELU_AUX : CUBLASLT_EPILOGUE_GELU; break;
      case Activation::None: break;
    }
    return forward == 0 ? CUBLASLT_EPILOGUE_DEFAULT : static_cast<cublasLtEpilogue_t>(forward);
  }

  std::optional<Split> split_at(const LibraryPart& part, bool with_sum) {
    Split split{.problem = product_, .rest = whole_, .sum = lowering_.schedule.placement.operand_sum(id_)};
    GemmProblem& problem = split.problem;
    problem.epilogue = epilogue_of(part);
    if (part.saved >= 0) problem.aux = take_over(split, part.saved);
    problem.d = take_over(split, part.result);
    if (part.residual >= 0) problem.c = rows_of(part.residual);
    if (part.bias >= 0) problem.bias = bias_for(split, part.bias);
    if (with_sum && !take_sum(split, part)) return std::nullopt;
    if (part.input >= 0)
      problem.aux = part.activation == Activation::GeluGradient ? rows_of(part.input) : mask_of(part.input);
    const bool complete =
        (part.bias < 0 || problem.bias) && (part.residual < 0 || problem.c) && (part.input < 0 || problem.aux);
    return complete && (!problem.aux || suits_epilogue(*problem.aux)) ? std::optional(split) : std::nullopt;
  }

  /// Takes no scratch memory for good, as it may never be launched.
  std::optional<MatmulDivision> divide_at(const LibraryPart& part, bool with_sum, Id* result = nullptr) {
    const Place mark = lowering_.scratch(0);
    const std::optional<Split> split = split_at(part, with_sum);
    const std::int64_t scratch_bytes = lowering_.scratch(0).offset - mark.offset;
    lowering_.free_scratch_from(mark);
    if (!split) return std::nullopt;
    if (result != nullptr) *result = split->result;
    return MatmulDivision{split->before, split->problem, loops_after(*split), scratch_bytes};
  }

  /// Adds the twins of the first division, which leave its sum, its activation or its bias to a generated kernel.
  void add_twins(std::vector<MatmulDivision>& divisions, std::span<const LibraryPart> parts) {
    if (!tunes() || dims_.numel() < least_tuned_elements) return;
    for (const LibraryPart& part : parts) {
      const auto is_alike = [&](const MatmulDivision& other) { return other.problem.epilogue == epilogue_of(part); };
      if (std::ranges::any_of(divisions, is_alike)) continue;
      if (std::optional<MatmulDivision> twin = divide_at(part, false)) divisions.push_back(std::move(*twin));
    }
  }

  /// Offers the library the first of `parts`.
  bool attempt(std::span<const LibraryPart> parts, bool with_sum) {
    Id result = ir::no_id;
    const std::optional<MatmulDivision> usual = divide_at(parts[0], with_sum, &result);
    if (!usual) return false;
    std::vector<MatmulDivision> divisions{*usual};
    add_twins(divisions, parts);
    std::vector<Written> results = results_of(lowering_, whole_);
    if (const auto sum = lowering_.schedule.placement.operand_sum(id_); sum && !results.empty())
      results.push_back(results_of(lowering_, loop_of(*sum)).at(0));
    const std::size_t first = lowering_.launches.size();
    if (!lowering_.choose(matmul_choice(lowering_.gpu, std::move(divisions), std::move(results)))) {
      log(Topic::Cuda, fmt::format("cuBLASLt refuses epilogue {} for {}", static_cast<int>(usual->problem.epilogue),
                                   to_string(lowering_.program, id_)));
      return false;
    }
    // A scatter goes on to change the values, and so would outdate a mask.
    if (parts[0].activation != Activation::Relu || result == ir::no_id ||
        lowering_.program[result].op == ir::Op::ScatterAdd) {
      return true;
    }
    for (std::size_t i = first; i < lowering_.launches.size(); ++i) {
      const auto* const gemm = dynamic_cast<const Gemm*>(lowering_.launches[i].get());
      if (gemm != nullptr && gemm->problem().epilogue == usual->problem.epilogue) lowering_.rectified[result] = i;
    }
    return true;
  }

  /// The product comes from a plain kernel, which is slow but takes any sizes.
  void without_library() {
    log(Topic::Cuda, fmt::format("a generated kernel computes {}", to_string(lowering_.program, id_)));
    const Split split = split_at(LibraryPart(), false).value();
    const GemmProblem& problem = split.problem;
    Words words;
    words.add(problem.batches).add(problem.rows).add(problem.columns).add(problem.depth);
    for (const Matrix& matrix : {problem.a, problem.b, problem.d}) {
      words.add(matrix.place).add(matrix.batch_stride);
      words.add(matrix.transposed ? 1 : matrix.stride).add(matrix.transposed ? matrix.stride : 1);
    }
    lowering_.launch_fixed({codegen::cuda::FixedKind::Matmul, problem.a.dtype},
                           problem.batches * divide_up(problem.rows, codegen::cuda::matmul_tile) *
                               divide_up(problem.columns, codegen::cuda::matmul_tile),
                           std::move(words));
    lower_loops(lowering_, loops_after(split));
  }

  PlacedLoop loop_of(const codegen::OperandSum& sum) const {
    return lowering_.place(lower_operand_sum(lowering_.program, lowering_.schedule.placement, id_, sum));
  }

  /// What is left to do after the product.
  std::vector<PlacedLoop> loops_after(const Split& split) const {
    std::vector<PlacedLoop> after;
    if (!split.rest.loop.kernel.stores.empty()) after.push_back(pruned(split.rest));
    if (split.sum) after.push_back(loop_of(*split.sum));
    return after;
  }

  Lowering& lowering_;
  Id id_;
  const ir::Node& node_;
  Shape dims_;
  /// The epilogue, with a store of the product if others read that.
  PlacedLoop whole_;
  GemmProblem product_;
};

}  // namespace

void lower_matmul(Lowering& lowering, Id matmul, const codegen::Loop& epilogue) {
  MatmulLowering(lowering, matmul, epilogue).run();
}

}  // namespace warmfuse::exec::cuda
