#include "gpu_probe/gpu.h"

#include <fmt/core.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "gpu_probe/check.h"

namespace warmfuse::probe {
namespace {

constexpr size_t workspace_bytes = 32 << 20;
constexpr int twin_threads = 128, twin_columns = 16;

// Each thread takes one row of a few columns. `activation` is an Activation. Sums are left unrounded.
constexpr const char* twin_source = R"(
struct Bf16 {
  unsigned short bits;
  Bf16() = default;
  Bf16(float x) { unsigned u = __float_as_uint(x); bits = (u + 0x7FFF + (u >> 16 & 1)) >> 16; }
  operator float() const { return __uint_as_float(bits << 16); }
};
struct F16 {
  unsigned short bits;
  F16() = default;
  F16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
struct Job { void* x; void* bias; void* saved; void* sums; long long m, n, ld; int activation, saves; };

template <class T, class F> void apply(const Job& job) {
  const long long i = blockIdx.x * blockDim.x + threadIdx.x;
  const bool inside = i < job.m;
  const F bias = inside && job.bias ? F(((T*)job.bias)[i]) : 0;
  F sum = 0;
  for (long long j = blockIdx.y * COLUMNS; j < job.n && j < (blockIdx.y + 1) * COLUMNS; ++j) {
    T* x = (T*)job.x + j * job.m + i;
    T* saved = (T*)job.saved + j * job.ld + i;
    unsigned* mask = (unsigned*)job.saved + (j * job.ld + i) / 32;
    F z = inside ? F(*x) + bias : 0;
    if (job.activation == 1 && job.saves) {
      const unsigned bits = __ballot_sync(~0u, z > 0);
      if (i % 32 == 0) *mask = bits;
    }
    if (!inside) continue;
    if (job.activation == 1) z = z > 0 ? z : 0;
    if (job.activation == 3) z = *mask >> i % 32 & 1 ? z : 0;
    if (job.activation == 2 || job.activation == 4) {
      if (job.saves) *saved = z;
      const F u = job.activation == 2 ? z : F(*saved), scale = 0.7978845608028654;
      const F t = tanh(scale * (u + F(0.044715) * u * u * u));
      z *= (1 + t + (job.activation == 2 ? 0 : u * (1 - t * t) * scale * (1 + F(0.134145) * u * u))) / 2;
    }
    if (job.activation || job.bias) *x = z;
    sum += z;
  }
  if (inside && job.sums) atomicAdd((F*)job.sums + i, sum);
}
extern "C" __global__ void f32(Job job) { apply<float, float>(job); }
extern "C" __global__ void f64(Job job) { apply<double, double>(job); }
extern "C" __global__ void bf16(Job job) { apply<Bf16, float>(job); }
extern "C" __global__ void f16(Job job) { apply<F16, float>(job); }
)";

struct Job {
  CUdeviceptr x, bias, saved, sums;
  int64_t m, n, ld;
  int activation, saves;
};

cudaDataType scale_type(const Problem& problem) {
  return problem.precision.input == CUDA_R_64F ? CUDA_R_64F : CUDA_R_32F;
}

}  // namespace

/// The descriptors of one problem, and the algorithms that are offered for it.
class Gpu::Matmul {
 public:
  Matmul(const Gpu& gpu, const Problem& problem, Way way)
      : gpu_(gpu),
        c_(problem.in_place ? gpu.d_ : gpu.c_),
        scales_(encode({problem.alpha, problem.beta}, scale_type(problem))) {
    const auto layout = [](cublasLtMatrixLayout_t& result, cudaDataType type, int64_t rows, int64_t columns,
                           bool transposed) {
      if (transposed) std::swap(rows, columns);
      CHECK(cublasLtMatrixLayoutCreate(&result, type, rows, columns, rows));
    };
    layout(a_, problem.precision.input, problem.m, problem.k, problem.transpose_a);
    layout(b_, problem.precision.input, problem.k, problem.n, problem.transpose_b);
    layout(d_, problem.precision.output, problem.m, problem.n, false);
    CHECK(cublasLtMatmulDescCreate(&operation_, problem.precision.compute, scale_type(problem)));
    set(CUBLASLT_MATMUL_DESC_TRANSA, problem.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, problem.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    const Epilogue& own = way == Way::Fused ? problem.epilogue : epilogue(CUBLASLT_EPILOGUE_DEFAULT);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, own.value);
    if (own.vector != Vector::None) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gpu.vector_);
    if (own.saves || own.reads_saved()) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, gpu.saved_);
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, problem.saved_ld());
    }

    cublasLtMatmulPreference_t preference = nullptr;
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    CHECK(cublasLtMatmulPreferenceCreate(&preference));
    CHECK(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes,
                                               8));
    CHECK(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions, 4));
    status_ = cublasLtMatmulAlgoGetHeuristic(gpu.library_, operation_, a_, b_, d_, d_, preference, results_.size(),
                                             results_.data(), &count_);
    cublasLtMatmulPreferenceDestroy(preference);
    if (status_ == CUBLAS_STATUS_SUCCESS && count_ > 0) status_ = results_[0].state;
  }

  Matmul(const Matmul&) = delete;
  Matmul& operator=(const Matmul&) = delete;
  ~Matmul() {
    for (const auto layout : {a_, b_, d_}) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulDescDestroy(operation_);
  }

  int algorithms() const { return count_; }

  /// Returns why it was refused, or nothing.
  std::string enqueue() const {
    if (status_ != CUBLAS_STATUS_SUCCESS) return fmt::format("heuristic: {}", cublasLtGetStatusName(status_));
    if (count_ == 0) return "no algorithm";
    const cublasStatus_t status =
        cublasLtMatmul(gpu_.library_, operation_, scales_.data(), pointer(gpu_.a_), a_, pointer(gpu_.b_), b_,
                       &scales_[scales_.size() / 2], pointer(c_), d_, pointer(gpu_.d_), d_, &results_[0].algo,
                       pointer(gpu_.workspace_), workspace_bytes, gpu_.stream_);
    return status == CUBLAS_STATUS_SUCCESS ? "" : fmt::format("matmul: {}", cublasLtGetStatusName(status));
  }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t name, T value) {
    CHECK(cublasLtMatmulDescSetAttribute(operation_, name, &value, sizeof value));
  }

  const Gpu& gpu_;
  CUdeviceptr c_;
  std::vector<std::byte> scales_;
  cublasLtMatmulDesc_t operation_ = nullptr;
  cublasLtMatrixLayout_t a_ = nullptr, b_ = nullptr, d_ = nullptr;
  std::array<cublasLtMatmulHeuristicResult_t, 8> results_{};
  int count_ = 0;
  cublasStatus_t status_;
};

Gpu::Gpu(size_t elements) : elements_(elements) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, 0));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));
  std::array<char, 256> name{};
  int major = 0, minor = 0, version = 0;
  CHECK(cuDeviceGetName(name.data(), name.size(), device));
  CHECK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  CHECK(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
  CHECK(cuDriverGetVersion(&version));
  architecture_ = 10 * major + minor;
  description_ =
      fmt::format("{} (sm_{}), driver {}, cuBLASLt {}", name.data(), architecture_, version, cublasLtGetVersion());

  CHECK(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
  CHECK(cuEventCreate(&start_, 0));
  CHECK(cuEventCreate(&end_, 0));
  CHECK(cublasLtCreate(&library_));
  for (CUdeviceptr* buffer : {&a_, &b_, &c_, &d_, &vector_, &saved_})
    CHECK(cuMemAlloc(buffer, elements * sizeof(double)));
  CHECK(cuMemAlloc(&workspace_, workspace_bytes));
  compile_twins();
}

void Gpu::compile_twins() {
  const std::string target = fmt::format("-arch=sm_{}", architecture_),
                    columns = fmt::format("-DCOLUMNS={}", twin_columns);
  const std::array options = {target.c_str(), columns.c_str(), "--no-cache", "-default-device"};
  nvrtcProgram program = nullptr;
  nvrtcCreateProgram(&program, twin_source, "twins.cu", 0, nullptr, nullptr);
  const bool compiled = nvrtcCompileProgram(program, options.size(), options.data()) == NVRTC_SUCCESS;
  size_t size = 0;
  (compiled ? nvrtcGetCUBINSize : nvrtcGetProgramLogSize)(program, &size);
  std::string output(size, '\0');
  (compiled ? nvrtcGetCUBIN : nvrtcGetProgramLog)(program, output.data());
  nvrtcDestroyProgram(&program);
  if (!compiled) throw std::runtime_error("NVRTC failed: " + output);

  CUmodule module = nullptr;
  CHECK(cuModuleLoadData(&module, output.data()));
  for (const auto& [type, name] :
       {std::pair{CUDA_R_32F, "f32"}, {CUDA_R_64F, "f64"}, {CUDA_R_16BF, "bf16"}, {CUDA_R_16F, "f16"}}) {
    CHECK(cuModuleGetFunction(&twins_[type], module, name));
  }
}

void Gpu::upload(CUdeviceptr to, const std::vector<std::byte>& bytes) {
  CHECK(cuMemcpyHtoDAsync(to, bytes.data(), bytes.size(), stream_));
}

std::vector<std::byte> Gpu::download(CUdeviceptr from, size_t count) {
  std::vector<std::byte> bytes(count);
  CHECK(cuMemcpyDtoHAsync(bytes.data(), from, count, stream_));
  CHECK(cuStreamSynchronize(stream_));
  return bytes;
}

void Gpu::upload_saved(const Problem& problem, const Values& saved) {
  Values padded(problem.saved_ld() * problem.n);
  for (int64_t i = 0; i < std::ssize(saved); ++i) padded[i / problem.m * problem.saved_ld() + i % problem.m] = saved[i];
  if (!problem.epilogue.has_mask()) return upload(saved_, encode(padded, problem.precision.output));
  std::vector<std::byte> mask(padded.size() / 8);
  for (size_t i = 0; i < padded.size(); ++i) mask[i / 8] |= std::byte{padded[i] > 0} << i % 8;
  upload(saved_, mask);
}

Values Gpu::download_saved(const Problem& problem) {
  const bool is_mask = problem.epilogue.has_mask();
  const size_t count = problem.saved_ld() * problem.n;
  const auto bytes = download(saved_, is_mask ? count / 8 : count * size_of(problem.precision.output));
  const Values padded = is_mask ? Values() : decode(bytes, problem.precision.output);
  Values saved(problem.m * problem.n);
  for (int64_t i = 0; i < std::ssize(saved); ++i) {
    const int64_t at = i / problem.m * problem.saved_ld() + i % problem.m;
    saved[i] = is_mask ? std::to_integer<int>(bytes[at / 8]) >> at % 8 & 1 : padded[at];
  }
  return saved;
}

void Gpu::launch_twin(const Problem& problem) {
  const Epilogue& own = problem.epilogue;
  if (own.value == CUBLASLT_EPILOGUE_DEFAULT) return;
  Job job{d_,
          own.vector == Vector::Bias ? vector_ : 0,
          saved_,
          own.sums() ? vector_ : 0,
          problem.m,
          problem.n,
          problem.saved_ld(),
          static_cast<int>(own.activation),
          own.saves};
  cudaDataType type = problem.precision.output;
  if (own.vector == Vector::SumOfA || own.vector == Vector::SumOfB) {
    job.x = own.vector == Vector::SumOfA ? a_ : b_;
    job.m = problem.vector_length();
    job.n = problem.k;
    type = problem.precision.input;
  }
  if (own.sums()) CHECK(cuMemsetD8Async(vector_, 0, job.m * size_of(scale_type(problem)), stream_));
  void* argument = &job;
  CHECK(cuLaunchKernel(twins_.at(type), (job.m + twin_threads - 1) / twin_threads,
                       (job.n + twin_columns - 1) / twin_columns, 1, twin_threads, 1, 1, 0, stream_, &argument,
                       nullptr));
}

Attempt Gpu::run(const Problem& problem, const Inputs& inputs, Way way) {
  const cudaDataType input = problem.precision.input, output = problem.precision.output;
  upload(a_, encode(inputs.a, input));
  upload(b_, encode(inputs.b, input));
  upload(d_, encode(Values(inputs.c.size(), 77), output));
  upload(problem.in_place ? d_ : c_, encode(inputs.c, output));
  upload(vector_, encode(inputs.vector, output));
  upload_saved(problem, inputs.saved);

  const Matmul matmul(*this, problem, way);
  Attempt attempt{matmul.algorithms(), matmul.enqueue(), {}};
  if (!attempt.refusal.empty()) return attempt;
  if (way == Way::Twin) launch_twin(problem);
  Outputs& outputs = attempt.outputs.emplace();
  outputs.d = decode(download(d_, problem.m * problem.n * size_of(output)), output);
  const cudaDataType sum_type = way == Way::Twin ? scale_type(problem) : output;
  if (problem.epilogue.sums())
    outputs.vector = decode(download(vector_, problem.vector_length() * size_of(sum_type)), sum_type);
  if (problem.epilogue.saves) outputs.saved = download_saved(problem);
  return attempt;
}

void Gpu::fill(const Precision& precision) {
  const Values pattern = random_inputs({precision, epilogues()[0], 1021, 1, 1}).a;
  for (const CUdeviceptr buffer : {a_, b_, vector_, saved_}) {
    const cudaDataType type = buffer == a_ || buffer == b_ ? precision.input : precision.output;
    const size_t total = elements_ * size_of(type);
    upload(buffer, encode(pattern, type));
    for (size_t done = pattern.size() * size_of(type); done < total; done *= 2) {
      CHECK(cuMemcpyDtoDAsync(buffer + done, buffer, std::min(done, total - done), stream_));
    }
  }
}

std::optional<double> Gpu::time(const Problem& problem, Way way, int repeats) {
  const Matmul matmul(*this, problem, way);
  // The first call loads the kernels, and is not timed.
  for (int call = 0; call <= repeats; ++call) {
    if (call == 1) CHECK(cuEventRecord(start_, stream_));
    if (!matmul.enqueue().empty()) return std::nullopt;
    if (way == Way::Twin) launch_twin(problem);
  }
  float milliseconds = 0;
  CHECK(cuEventRecord(end_, stream_));
  CHECK(cuEventSynchronize(end_));
  CHECK(cuEventElapsedTime(&milliseconds, start_, end_));
  return 1e3 * milliseconds / repeats;
}

}  // namespace warmfuse::probe
