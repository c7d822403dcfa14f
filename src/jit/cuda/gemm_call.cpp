#include "jit/cuda/gemm_call.h"

#include <array>
#include <limits>
#include <span>

#include "support/error.h"

// cuBLASLt is column-major, and so sees every matrix transposed: it is given dᵀ = bᵀ·aᵀ.
namespace warmfuse::exec::cuda {
namespace {

constexpr std::string_view planning = "planning a matmul";
constexpr int most_algorithms = 8;

cudaDataType_t type_of(DType dtype) {
  if (is_half(dtype)) return dtype == DType::BFloat16 ? CUDA_R_16BF : CUDA_R_16F;
  return dtype == DType::Float64 ? CUDA_R_64F : CUDA_R_32F;
}

/// The library checks each attribute's size, so `T` must be the type that its header names.
template <class T, class Handle, class Attribute>
void set(cublasStatus_t (*setter)(Handle, Attribute, const void*, std::size_t), Handle handle, Attribute attribute,
         std::type_identity_t<T> value) {
  check(setter(handle, attribute, &value, sizeof value), planning);
}

GemmCall::Owned<cublasLtMatrixLayout_t> layout_of(const Matrix& matrix, std::int64_t batches, std::int64_t rows,
                                                  std::int64_t columns) {
  if (matrix.transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t layout = nullptr;
  check(blas().cublasLtMatrixLayoutCreate(&layout, type_of(matrix.dtype), columns, rows, matrix.stride), planning);
  GemmCall::Owned<cublasLtMatrixLayout_t> owned(layout, blas().cublasLtMatrixLayoutDestroy);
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

bool allows_two_buffers(const Algorithm& algorithm) {
  std::int32_t allows = 0;
  std::size_t written = 0;
  return blas().cublasLtMatmulAlgoCapGetAttribute(&algorithm, CUBLASLT_ALGO_CAP_OUT_OF_PLACE_RESULT_SUPPORT, &allows,
                                                  sizeof allows, &written) == CUBLAS_STATUS_SUCCESS &&
         allows != 0;
}

/// From cuBLAS 12.6.3 on, a sum that is split over blocks may be wrong if the parts leave a remainder, and are each a
/// whole number of the kernel's steps (6580689 in the toolkit's release notes). Every step is a multiple of 8.
bool may_split_wrongly(const Algorithm& algorithm, std::int64_t depth) {
  std::int32_t parts = 0;
  std::size_t written = 0;
  return blas().cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &parts, sizeof parts,
                                                     &written) == CUBLAS_STATUS_SUCCESS &&
         parts > 1 && depth % parts != 0 && depth / parts % 8 == 0;
}

}  // namespace

std::string describe(const GemmProblem& problem) {
  return fmt::format("matmul of {} {}[{}, {}] by [{}, {}], epilogue {}", problem.batches, problem.a.dtype, problem.rows,
                     problem.depth, problem.depth, problem.columns, static_cast<int>(problem.epilogue));
}

bool library_can_step_over(const Matrix& matrix) {
  return matrix.stride <= std::numeric_limits<std::int32_t>::max() / size_of(matrix.dtype);
}

cache::Hasher hash_kind(const GemmProblem& problem) {
  cache::Hasher hasher;
  hasher.add(problem.epilogue).add(problem.c.has_value()).add(problem.tf32);
  for (const Matrix& matrix : {problem.a, problem.b, problem.c.value_or(problem.d), problem.d})
    hasher.add(matrix.dtype).add(matrix.transposed).add(alignment_of(matrix));
  return hasher;
}

/// What cuBLASLt needs on one GPU.
struct GemmCall::Session {
  cublasLtHandle_t handle = nullptr;
  Address workspace = 0;
  std::int64_t workspace_bytes = 0;

  static const Session* of(Gpu& gpu) {
    static constinit std::array<Session, std::numeric_limits<std::int8_t>::max() + 1> all;
    Session& session = all[gpu.device.index()];
    if (session.handle == nullptr) check(blas().cublasLtCreate(&session.handle), "starting");
    // The sizes that NVIDIA advises.
    session.workspace_bytes = std::int64_t{gpu.properties.architecture >= 90 ? 32 : 4} << 20;
    if (session.workspace == 0) session.workspace = gpu.allocate(session.workspace_bytes);
    return &session;
  }
};

GemmCall::GemmCall(Gpu& gpu, const GemmProblem& problem)
    : session_(Session::of(gpu)),
      operation_(nullptr, blas().cublasLtMatmulDescDestroy),
      a_(layout_of(problem.a, problem.batches, problem.rows, problem.depth)),
      b_(layout_of(problem.b, problem.batches, problem.depth, problem.columns)),
      c_(layout_of(problem.c.value_or(problem.d), problem.batches, problem.rows, problem.columns)),
      d_(layout_of(problem.d, problem.batches, problem.rows, problem.columns)) {
  const DType dtype = problem.a.dtype;
  const cublasComputeType_t compute = dtype == DType::Float64 ? CUBLAS_COMPUTE_64F
                                      : problem.tf32          ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                              : CUBLAS_COMPUTE_32F;
  cublasLtMatmulDesc_t made = nullptr;
  check(blas().cublasLtMatmulDescCreate(&made, compute, dtype == DType::Float64 ? CUDA_R_64F : CUDA_R_32F), planning);
  operation_.reset(made);
  const auto setter = blas().cublasLtMatmulDescSetAttribute;
  set<std::int32_t>(setter, made, CUBLASLT_MATMUL_DESC_TRANSA, problem.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<std::int32_t>(setter, made, CUBLASLT_MATMUL_DESC_TRANSB, problem.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<std::uint32_t>(setter, made, CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
  if (problem.aux) set<std::int64_t>(setter, made, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, problem.aux->stride);
}

void GemmCall::point_at(const GemmProblem& problem, Address bias, Address aux) const {
  const auto setter = blas().cublasLtMatmulDescSetAttribute;
  if (problem.bias) set<Address>(setter, operation_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  if (problem.aux) set<Address>(setter, operation_.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, aux);
}

std::vector<Algorithm> GemmCall::algorithms(const GemmProblem& problem) const {
  // The heuristic looks at how these two are aligned.
  point_at(problem, session_->workspace + gpu_input_alignment, session_->workspace + gpu_input_alignment);
  cublasLtMatmulPreference_t preference = nullptr;
  check(blas().cublasLtMatmulPreferenceCreate(&preference), planning);
  const Owned<cublasLtMatmulPreference_t> owned(preference, blas().cublasLtMatmulPreferenceDestroy);
  const auto setter = blas().cublasLtMatmulPreferenceSetAttribute;
  set<std::uint64_t>(setter, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, session_->workspace_bytes);
  // Partial sums must not be rounded to a 16-bit result type.
  set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                     CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(problem.b));
  set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(problem.a));
  set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                     alignment_of(problem.c.value_or(problem.d)));
  set<std::uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(problem.d));
  std::array<cublasLtMatmulHeuristicResult_t, most_algorithms> results{};
  int found = 0;
  if (blas().cublasLtMatmulAlgoGetHeuristic(session_->handle, operation_.get(), b_.get(), a_.get(),
                                            problem.c ? c_.get() : d_.get(), d_.get(), preference, most_algorithms,
                                            results.data(), &found) != CUBLAS_STATUS_SUCCESS) {
    return {};
  }
  std::vector<Algorithm> offered;
  for (const cublasLtMatmulHeuristicResult_t& result : std::span(results).first(found)) {
    if (result.state == CUBLAS_STATUS_SUCCESS && (!problem.c || allows_two_buffers(result.algo)) &&
        !may_split_wrongly(result.algo, problem.depth)) {
      offered.push_back(result.algo);
    }
  }
  return offered;
}

cublasStatus_t GemmCall::enqueue(const Algorithm& algorithm, const GemmProblem& places, Frame frame,
                                 CUstream stream) const {
  static constexpr std::array<float, 2> floats{0, 1};
  static constexpr std::array<double, 2> doubles{0, 1};
  const auto factor = [&](std::size_t value) {
    return places.a.dtype == DType::Float64 ? static_cast<const void*>(&doubles[value]) : &floats[value];
  };
  const auto pointer = [&](const Matrix& matrix) { return pointer_to<void>(matrix.place.in(frame)); };
  point_at(places, places.bias.value_or(Place()).in(frame), places.aux.value_or(Matrix()).place.in(frame));
  // C and D must have one descriptor if they are one buffer.
  void* const c = pointer(places.c.value_or(places.d));
  void* const d = pointer(places.d);
  return blas().cublasLtMatmul(session_->handle, operation_.get(), factor(1), pointer(places.b), b_.get(),
                               pointer(places.a), a_.get(), factor(places.c ? 1 : 0), c, c == d ? d_.get() : c_.get(),
                               d, d_.get(), &algorithm, pointer_to<void>(session_->workspace),
                               session_->workspace_bytes, stream);
}

}  // namespace warmfuse::exec::cuda
