#include "jit/cuda/gemm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <unordered_map>

#include "support/arithmetic.h"
#include "support/element.h"
#include "support/error.h"
#include "support/settings.h"

// cuBLASLt is column-major, and so sees every matrix transposed: it is given dᵀ = bᵀ·aᵀ.
namespace warmfuse::exec::cuda {
namespace {

constexpr std::string_view planning = "planning a matmul";

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

cudaDataType_t type_of(DType dtype) {
  return dtype == DType::Float64 ? CUDA_R_64F : dtype == DType::BFloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

/// The library checks each attribute's size, so `T` must be the type that its header names.
template <class T, class Handle, class Attribute>
void set(cublasStatus_t (*setter)(Handle, Attribute, const void*, std::size_t), Handle handle, Attribute attribute,
         std::type_identity_t<T> value) {
  check(setter(handle, attribute, &value, sizeof value), planning);
}

Owned<cublasLtMatrixLayout_t> layout_of(const Matrix& matrix, std::int64_t batches, std::int64_t rows,
                                        std::int64_t columns) {
  if (matrix.transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t layout = nullptr;
  check(blas().cublasLtMatrixLayoutCreate(&layout, type_of(matrix.dtype), columns, rows, matrix.stride), planning);
  Owned<cublasLtMatrixLayout_t> owned(layout, blas().cublasLtMatrixLayoutDestroy);
  if (batches > 1) {
    const auto setter = blas().cublasLtMatrixLayoutSetAttribute;
    set<std::int32_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(batches));
    set<std::int64_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return owned;
}

/// Of every row, in bytes. No base is known to have more than 16.
std::uint32_t alignment_of(const Matrix& matrix) {
  const auto bits = static_cast<std::uint32_t>(gpu_input_alignment | matrix.place.offset |
                                               (matrix.stride | matrix.batch_stride) * size_of(matrix.dtype));
  return bits & (0 - bits);
}

/// The tanh form, or its derivative.
double tanh_gelu_of(double x, bool slope) {
  constexpr double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const double gate = (1 + std::tanh(scale * x * (1 + 0.044715 * x * x))) / 2;
  return slope ? gate + 2 * gate * (1 - gate) * scale * x * (1 + 3 * 0.044715 * x * x) : x * gate;
}

cache::Key key_of(const GemmProblem& problem) {
  cache::Hasher hasher;
  hasher.add(problem.batches).add(problem.rows).add(problem.columns).add(problem.depth).add(problem.epilogue);
  for (const Matrix& matrix :
       {problem.a, problem.b, problem.c.value_or(Matrix()), problem.d, problem.aux.value_or(Matrix())}) {
    hasher.add(matrix.dtype)
        .add(matrix.stride)
        .add(matrix.batch_stride)
        .add(matrix.transposed)
        .add(alignment_of(matrix));
  }
  return hasher.finish();
}

}  // namespace

/// What cuBLASLt needs on one GPU.
struct Gemm::Library {
  cublasLtHandle_t handle = nullptr;
  Address workspace = 0;
  std::int64_t workspace_bytes = 0;
  std::unordered_map<cache::Key, bool, cache::KeyHash> trials;

  /// Needs a `Gpu::Use`.
  static Library& of(Gpu& gpu) {
    static auto* const all = new std::array<Library, std::numeric_limits<std::int8_t>::max() + 1>;
    Library& library = (*all)[gpu.device.index()];
    if (library.handle == nullptr) check(blas().cublasLtCreate(&library.handle), "starting");
    // The sizes that NVIDIA advises.
    library.workspace_bytes = std::int64_t{gpu.properties.architecture >= 90 ? 32 : 4} << 20;
    if (library.workspace == 0) library.workspace = gpu.allocate(library.workspace_bytes);
    return library;
  }
};

struct Gemm::Plan {
  Plan(Library& shared, const GemmProblem& problem)
      : library(shared),
        operation(nullptr, blas().cublasLtMatmulDescDestroy),
        a(layout_of(problem.a, problem.batches, problem.rows, problem.depth)),
        b(layout_of(problem.b, problem.batches, problem.depth, problem.columns)),
        c(layout_of(problem.c.value_or(problem.d), problem.batches, problem.rows, problem.columns)),
        d(layout_of(problem.d, problem.batches, problem.rows, problem.columns)) {
    const DType dtype = problem.a.dtype;
    const cublasComputeType_t compute = dtype == DType::Float64                           ? CUBLAS_COMPUTE_64F
                                        : dtype == DType::Float32 && settings().cuda_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                                          : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t made = nullptr;
    check(blas().cublasLtMatmulDescCreate(&made, compute, dtype == DType::Float64 ? CUDA_R_64F : CUDA_R_32F), planning);
    operation.reset(made);
    const auto setter = blas().cublasLtMatmulDescSetAttribute;
    set<std::int32_t>(setter, made, CUBLASLT_MATMUL_DESC_TRANSA, problem.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<std::int32_t>(setter, made, CUBLASLT_MATMUL_DESC_TRANSB, problem.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<std::uint32_t>(setter, made, CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
    if (problem.aux) set<std::int64_t>(setter, made, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, problem.aux->stride);
    // The heuristic looks at how these two are aligned.
    point_at(problem, library.workspace + gpu_input_alignment, library.workspace + gpu_input_alignment);
  }

  void point_at(const GemmProblem& problem, Address bias, Address aux) const {
    const auto setter = blas().cublasLtMatmulDescSetAttribute;
    if (problem.bias) set<Address>(setter, operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    if (problem.aux) set<Address>(setter, operation.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, aux);
  }

  bool choose_algorithm(const GemmProblem& problem) {
    cublasLtMatmulPreference_t preference = nullptr;
    check(blas().cublasLtMatmulPreferenceCreate(&preference), planning);
    const Owned<cublasLtMatmulPreference_t> owned(preference, blas().cublasLtMatmulPreferenceDestroy);
    const auto setter = blas().cublasLtMatmulPreferenceSetAttribute;
    set<std::uint64_t>(setter, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, library.workspace_bytes);
    // Partial sums must not be rounded to a 16-bit result type.
    set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                       CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(problem.b));
    set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(problem.a));
    set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                       alignment_of(problem.c.value_or(problem.d)));
    set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(problem.d));
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = blas().cublasLtMatmulAlgoGetHeuristic(
        library.handle, operation.get(), b.get(), a.get(), c.get(), d.get(), preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0 || best.state != CUBLAS_STATUS_SUCCESS) return false;
    algorithm = best.algo;
    if (!problem.c) return true;
    std::int32_t out_of_place = 0;
    std::size_t written = 0;
    return blas().cublasLtMatmulAlgoCapGetAttribute(&algorithm, CUBLASLT_ALGO_CAP_OUT_OF_PLACE_RESULT_SUPPORT,
                                                    &out_of_place, sizeof out_of_place,
                                                    &written) == CUBLAS_STATUS_SUCCESS &&
           out_of_place != 0;
  }

  Library& library;
  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> a;
  Owned<cublasLtMatrixLayout_t> b;
  Owned<cublasLtMatrixLayout_t> c;
  Owned<cublasLtMatrixLayout_t> d;
  cublasLtMatmulAlgo_t algorithm{};
};

std::unique_ptr<Gemm> Gemm::plan(Gpu& gpu, const GemmProblem& problem) {
  const Gpu::Use use(gpu);
  Library& library = Library::of(gpu);
  auto gemm = std::make_unique<Gemm>();
  gemm->problem_ = problem;
  gemm->plan_ = std::make_shared<Plan>(library, problem);
  if (!gemm->plan_->choose_algorithm(problem)) return nullptr;
  if (problem.epilogue == CUBLASLT_EPILOGUE_DEFAULT) return gemm;
  const cache::Key key = key_of(problem);
  if (!library.trials.contains(key)) library.trials.emplace(key, gemm->passes_trial(gpu));
  return library.trials.at(key) ? std::move(gemm) : nullptr;
}

void Gemm::replace_with(Gemm&& other) {
  problem_ = other.problem_;
  plan_ = std::move(other.plan_);
}

/// The library may offer an algorithm for an epilogue and then refuse to run it, which must not happen halfway through
/// a step; and it does not say how exact its activations are. So each runs once in the workspace, on zeros but for two
/// inputs to the activation.
bool Gemm::passes_trial(Gpu& gpu) const {
  GemmProblem trial = problem_;
  std::int64_t bytes = 0;
  const auto relocate = [&](Place& place, std::int64_t size) {
    place = {workspace_slot, bytes + (place.offset & (gpu_input_alignment - 1))};
    bytes = round_up(place.offset + size, 256);
  };
  const auto relocate_matrix = [&](Matrix& matrix, std::int64_t rows, std::int64_t columns) {
    relocate(matrix.place, (matrix.transposed ? columns : rows) * matrix.stride * size_of(matrix.dtype));
  };
  relocate_matrix(trial.a, trial.rows, trial.depth);
  relocate_matrix(trial.b, trial.depth, trial.columns);
  relocate_matrix(trial.d, trial.rows, trial.columns);
  if (trial.c) relocate_matrix(*trial.c, trial.rows, trial.columns);
  if (trial.aux) relocate_matrix(*trial.aux, trial.rows, trial.columns);
  if (trial.bias) relocate(*trial.bias, std::max(trial.rows, trial.columns) * size_of(trial.d.dtype));
  std::array<Address, first_input_slot> frame{};
  frame[workspace_slot] = gpu.workspace(bytes);
  zero_on(gpu.stream(), frame[workspace_slot], bytes);
  const auto address = [&](const Matrix& matrix, std::int64_t row) {
    return matrix.place.in(frame) + row * (matrix.transposed ? 1 : matrix.stride) * size_of(matrix.dtype);
  };
  const auto put = [&](const Matrix& matrix, std::int64_t row, double value) {
    const Bits bits = encode(value, matrix.dtype);
    gpu.upload(address(matrix, row), reinterpret_cast<const std::byte*>(&bits), size_of(matrix.dtype));
  };
  const auto get = [&](Address from, DType dtype) {
    Bits bits = 0;
    gpu.peek(reinterpret_cast<std::byte*>(&bits), from, size_of(dtype));
    return decode(bits, dtype);
  };
  const bool relu = (trial.epilogue & CUBLASLT_EPILOGUE_RELU) != 0;
  const bool gelu = (trial.epilogue & CUBLASLT_EPILOGUE_GELU) != 0;
  const bool gelu_slope = (trial.epilogue & CUBLASLT_EPILOGUE_DGELU) == CUBLASLT_EPILOGUE_DGELU;
  const std::array inputs = relu ? std::array{std::nan(""), 0.0} : std::array{-1.25, 0.75};
  put(trial.b, 0, 1);
  for (const int row : {0, 1}) {
    put(trial.a, row, gelu_slope ? 1 : inputs[row]);
    if (gelu_slope) put(*trial.aux, row, inputs[row]);
  }
  if (call(trial, frame, gpu.stream()) != CUBLAS_STATUS_SUCCESS) return false;

  const auto result = [&](int row) { return get(address(trial.d, row), trial.d.dtype).real(); };
  if (relu) {
    // NaN stays, and the gradient passes there and not at 0.
    const auto passes = [&](int row) {
      return (get(trial.aux->place.in(frame) + row * trial.aux->stride / 8, DType::UInt8).integer() & 1) != 0;
    };
    return std::isnan(result(0)) && (!trial.aux || (passes(0) && !passes(1)));
  }
  const double tolerance = is_half(trial.d.dtype) ? 1e-2 : 1e-6;
  const auto is_exact = [&](int row) {
    return std::abs(result(row) - tanh_gelu_of(inputs[row], gelu_slope)) <= tolerance;
  };
  return (!gelu && !gelu_slope) || (is_exact(0) && is_exact(1));
}

cublasStatus_t Gemm::call(const GemmProblem& places, Frame frame, CUstream stream) const {
  static constexpr std::array<float, 2> floats{0, 1};
  static constexpr std::array<double, 2> doubles{0, 1};
  const auto factor = [&](std::size_t value) {
    return places.a.dtype == DType::Float64 ? static_cast<const void*>(&doubles[value]) : &floats[value];
  };
  const auto pointer = [&](const Matrix& matrix) { return pointer_to<void>(matrix.place.in(frame)); };
  const Plan& plan = *plan_;
  plan.point_at(places, places.bias.value_or(Place()).in(frame), places.aux.value_or(Matrix()).place.in(frame));
  return blas().cublasLtMatmul(
      plan.library.handle, plan.operation.get(), factor(1), pointer(places.b), plan.b.get(), pointer(places.a),
      plan.a.get(), factor(places.c ? 1 : 0), pointer(places.c.value_or(places.d)), plan.c.get(), pointer(places.d),
      plan.d.get(), &plan.algorithm, pointer_to<void>(plan.library.workspace), plan.library.workspace_bytes, stream);
}

void Gemm::enqueue(Frame frame, const RunContext& context) const {
  const cublasStatus_t status = call(problem_, frame, stream_of(context));
  if (status != CUBLAS_STATUS_SUCCESS) check(status, "running " + name());
}

std::string Gemm::name() const {
  return fmt::format("matmul of {} {}[{}, {}] by [{}, {}], epilogue {}", problem_.batches, problem_.a.dtype,
                     problem_.rows, problem_.depth, problem_.depth, problem_.columns,
                     static_cast<int>(problem_.epilogue));
}

}  // namespace warmfuse::exec::cuda
