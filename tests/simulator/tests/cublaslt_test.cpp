// The cuBLASLt stand-in's descriptors and rules. The GPU probe checks its values for every epilogue and type.
#include <cublasLt.h>

#include <array>

#include "simulator/tests/fixture.h"

namespace warmfuse::simulator {
namespace {

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }  // NOLINT(performance-no-int-to-ptr)

/// D[4, 3] = A[4, 2] B[2, 3] in float32, with A and B counting from 0. Each test changes something.
class Matmul : public Simulator {
 protected:
  void SetUp() override {
    Simulator::SetUp();
    ASSERT_EQ(cublasLtCreate(&handle), CUBLAS_STATUS_SUCCESS);
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatrixLayoutCreate(&a_layout, CUDA_R_32F, 4, 2, 4);
    cublasLtMatrixLayoutCreate(&b_layout, CUDA_R_32F, 2, 3, 2);
    cublasLtMatrixLayoutCreate(&d_layout, CUDA_R_32F, 4, 3, 4);
    a = ramp(8);
    b = ramp(6);
    c = d = allocate(48);
    ok(cuStreamSynchronize(stream));
  }

  void TearDown() override {
    control()->set_algorithms(Algorithms::All);
    for (const auto layout : {a_layout, b_layout, d_layout}) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulPreferenceDestroy(preference);
    cublasLtMatmulDescDestroy(operation);
    EXPECT_EQ(cublasLtDestroy(handle), CUBLAS_STATUS_SUCCESS);
    Simulator::TearDown();
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t name, T value) {
    ASSERT_EQ(cublasLtMatmulDescSetAttribute(operation, name, &value, sizeof value), CUBLAS_STATUS_SUCCESS);
  }
  template <class T>
  void set(cublasLtMatmulPreferenceAttributes_t name, T value) {
    ASSERT_EQ(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof value), CUBLAS_STATUS_SUCCESS);
  }
  template <class T>
  static void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name, T value) {
    ASSERT_EQ(cublasLtMatrixLayoutSetAttribute(layout, name, &value, sizeof value), CUBLAS_STATUS_SUCCESS);
  }

  cublasStatus_t query() {
    return cublasLtMatmulAlgoGetHeuristic(handle, operation, a_layout, b_layout, d_layout, d_layout, preference, 1,
                                          &chosen, &count);
  }

  cublasStatus_t multiply(CUdeviceptr workspace = 0, size_t workspace_bytes = 0) {
    if (const cublasStatus_t status = query(); status != CUBLAS_STATUS_SUCCESS) return status;
    return cublasLtMatmul(handle, operation, &alpha, pointer(a), a_layout, pointer(b), b_layout, &beta, pointer(c),
                          d_layout, pointer(d), d_layout, &chosen.algo, pointer(workspace), workspace_bytes, stream);
  }

  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatmulPreference_t preference = nullptr;
  cublasLtMatrixLayout_t a_layout = nullptr, b_layout = nullptr, d_layout = nullptr;
  cublasLtMatmulHeuristicResult_t chosen{};
  int count = -1;
  CUdeviceptr a = 0, b = 0, c = 0, d = 0;
  float alpha = 1, beta = 0;
};

constexpr cublasStatus_t success = CUBLAS_STATUS_SUCCESS, invalid = CUBLAS_STATUS_INVALID_VALUE,
                         unsupported = CUBLAS_STATUS_NOT_SUPPORTED;

TEST_F(Matmul, IsColumnMajorAndFreezesItsScalesInAGraph) {
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  ok(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  EXPECT_EQ(multiply(), success);
  ok(cuStreamEndCapture(stream, &graph));
  alpha = 5;
  ok(cuGraphInstantiateWithFlags(&executable, graph, 0));
  ok(cuGraphLaunch(executable, stream));
  EXPECT_EQ(download(d, 12), (std::vector<float>{4, 5, 6, 7, 12, 17, 22, 27, 20, 29, 38, 47}));
}

TEST_F(Matmul, BatchesTakeTheirStridesAndMayNotCollide) {
  for (const auto layout : {a_layout, b_layout, d_layout}) set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 2);
  EXPECT_TRUE(caught(multiply(), invalid, "batches overlap"));
  set(a_layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t{8});
  set(d_layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t{4});
  set(d_layout, CUBLASLT_MATRIX_LAYOUT_LD, int64_t{8});
  a = ramp(16);
  c = d = allocate(96);
  ASSERT_EQ(multiply(), success);
  EXPECT_EQ(download(d, 10), (std::vector<float>{4, 5, 6, 7, 12, 13, 14, 15, 12, 17}));
}

TEST_F(Matmul, Tf32RoundsTheInputs) {
  a = upload(std::vector<float>(8, 1 + 0x1p-10F + 0x1p-13F));
  set(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, CUBLAS_COMPUTE_32F_FAST_TF32);
  ASSERT_EQ(multiply(), success);
  EXPECT_EQ(download(d, 1)[0], 1 + 0x1p-10F);
}

TEST_F(Matmul, OperandsAreCheckedWhenItRuns) {
  beta = 1;
  ASSERT_EQ(multiply(), success);
  EXPECT_TRUE(
      caught(cuStreamSynchronize(stream), CUDA_ERROR_LAUNCH_FAILED, "never written\n  in cublasLtMatmul, operand C"));
  b = ramp(5);
  ASSERT_EQ(multiply(), success);
  EXPECT_TRUE(caught(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS, "operand B"));
  a = d;
  EXPECT_TRUE(caught(multiply(), invalid, "overlaps"));
}

TEST_F(Matmul, ShapesAndTypesMustAgree) {
  set(b_layout, CUBLASLT_MATRIX_LAYOUT_TYPE, CUDA_R_16BF);
  EXPECT_TRUE(caught(query(), unsupported, "share a type"));
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  EXPECT_TRUE(caught(query(), invalid, "shapes do not agree"));
  set(a_layout, CUBLASLT_MATRIX_LAYOUT_LD, int64_t{3});
  EXPECT_TRUE(caught(query(), invalid, "ld must cover"));
}

TEST_F(Matmul, EpiloguesHaveRules) {
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, ramp(4));
  EXPECT_TRUE(caught(query(), invalid, "bias pointer"));
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BGRADB);
  EXPECT_TRUE(caught(query(), unsupported, "BGRADB needs B transposed"));
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU_AUX_BIAS);
  EXPECT_TRUE(caught(query(), invalid, "aux pointer"));
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, allocate(48));
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{64});
  EXPECT_TRUE(caught(query(), invalid, "aux ld"));
  set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{128});
  EXPECT_EQ(multiply(), success);
}

TEST_F(Matmul, AnAlgorithmAssumesTheAlignmentAndTheWorkspaceThatWerePromised) {
  a = ramp(9) + 4;
  EXPECT_TRUE(caught(multiply(), unsupported, "A is misaligned"));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 4);
  EXPECT_EQ(multiply(), success);
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, int64_t{1024});
  const CUdeviceptr workspace = allocate(2048);
  EXPECT_TRUE(caught(multiply(), invalid, "too small"));
  EXPECT_TRUE(caught(multiply(workspace + 16, 1024), invalid, "aligned to 256"));
  EXPECT_EQ(multiply(workspace, 1024), success);
}

TEST_F(Matmul, AlgorithmsCanBeWithheld) {
  const auto offered = [&](Algorithms algorithms) {
    control()->set_algorithms(algorithms);
    return query() == success ? count : -1;
  };
  EXPECT_EQ(offered(Algorithms::None), 0);
  EXPECT_EQ(offered(Algorithms::Plain), 1);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU);
  EXPECT_EQ(offered(Algorithms::Plain), 0);
  EXPECT_EQ(offered(Algorithms::Late), 1);
  EXPECT_TRUE(caught(multiply(), unsupported, "refused"));

  EXPECT_EQ(offered(Algorithms::InPlace), 1);
  int out_of_place = -1;
  cublasLtMatmulAlgoCapGetAttribute(&chosen.algo, CUBLASLT_ALGO_CAP_OUT_OF_PLACE_RESULT_SUPPORT, &out_of_place, 4,
                                    nullptr);
  EXPECT_EQ(out_of_place, 0);
  c = ramp(12);
  beta = 1;
  EXPECT_TRUE(caught(multiply(), unsupported, "one buffer"));
}

/// Compares each attribute that the stand-in knows, and returns how many those are.
template <class Descriptor, class Name>
int compare_attributes(Descriptor own, cublasStatus_t (*get_own)(Descriptor, Name, void*, size_t, size_t*),
                       Descriptor real, decltype(get_own) get_real, int last) {
  int known = 0;
  for (int number = 0; number <= last; ++number) {
    const auto name = static_cast<Name>(number);
    size_t own_size = 0, real_size = 0;
    if (get_own(own, name, nullptr, 0, &own_size) != success) continue;
    ++known;
    int64_t own_value = 0, real_value = 0;
    get_own(own, name, &own_value, own_size, nullptr);
    EXPECT_EQ(get_real(real, name, &real_value, own_size, &real_size), success) << number;
    EXPECT_EQ(std::pair(own_size, own_value), std::pair(real_size, real_value)) << number;
  }
  return known;
}

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(library, #name))

TEST_F(Matmul, AttributesHaveTheSizesAndDefaultsOfTheRealLibrary) {
  void* library = dlopen(WARMFUSE_CUBLASLT_LIBRARY, RTLD_LAZY);
  ASSERT_NE(library, nullptr) << dlerror();
  ASSERT_NE(REAL(cublasLtMatmul), &cublasLtMatmul);
  cublasLtMatrixLayout_t real_layout = nullptr;
  cublasLtMatmulDesc_t real_operation = nullptr;
  cublasLtMatmulPreference_t real_preference = nullptr;
  REAL(cublasLtMatrixLayoutCreate)(&real_layout, CUDA_R_32F, 4, 2, 4);
  REAL(cublasLtMatmulDescCreate)(&real_operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  REAL(cublasLtMatmulPreferenceCreate)(&real_preference);
  EXPECT_EQ(compare_attributes(a_layout, cublasLtMatrixLayoutGetAttribute, real_layout,
                               REAL(cublasLtMatrixLayoutGetAttribute), 8),
            7);
  EXPECT_EQ(compare_attributes(operation, cublasLtMatmulDescGetAttribute, real_operation,
                               REAL(cublasLtMatmulDescGetAttribute), 26),
            15);
  EXPECT_EQ(compare_attributes(preference, cublasLtMatmulPreferenceGetAttribute, real_preference,
                               REAL(cublasLtMatmulPreferenceGetAttribute), 8),
            6);
  const int narrow = 128;
  EXPECT_EQ(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, &narrow, 4), invalid);
}

}  // namespace
}  // namespace warmfuse::simulator
