// cuBLASLt's handle, heuristic and matmul, with the rules that its header, its diagnostics and its users give.
#include <algorithm>
#include <array>
#include <bit>

#include "simulator/cublaslt/descriptors.h"
#include "simulator/cublaslt/product.h"
#include "simulator/driver/device.h"
#include "simulator/driver/streams.h"

namespace warmfuse::simulator {
namespace {

struct Library {};
using Libraries = Handles<cublasLtHandle_t, Library>;

/// What the heuristic puts in a cublasLtMatmulAlgo_t.
struct Algorithm {
  static constexpr uint64_t valid = 0x5349'4D55'4C41'5445;
  uint64_t tag = valid;
  std::array<int64_t, 4> alignments{1, 1, 1, 1};
  int64_t epilogue = 0;
  int64_t workspace_bytes = 0;
  int16_t out_of_place = 1;
  int16_t offer = 0;  ///< The `Algorithms` that it is one of.
  int16_t rank = 0;   ///< Its place among them.
  int16_t splits = 1;
};

constexpr std::array known_epilogues = {
    CUBLASLT_EPILOGUE_DEFAULT,   CUBLASLT_EPILOGUE_BIAS,        CUBLASLT_EPILOGUE_RELU,
    CUBLASLT_EPILOGUE_RELU_BIAS, CUBLASLT_EPILOGUE_RELU_AUX,    CUBLASLT_EPILOGUE_RELU_AUX_BIAS,
    CUBLASLT_EPILOGUE_DRELU,     CUBLASLT_EPILOGUE_DRELU_BGRAD, CUBLASLT_EPILOGUE_GELU,
    CUBLASLT_EPILOGUE_GELU_BIAS, CUBLASLT_EPILOGUE_GELU_AUX,    CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
    CUBLASLT_EPILOGUE_DGELU,     CUBLASLT_EPILOGUE_DGELU_BGRAD, CUBLASLT_EPILOGUE_BGRADA,
    CUBLASLT_EPILOGUE_BGRADB};

void require(bool holds, const char* rule) {
  if (!holds) fail(CUDA_ERROR_INVALID_VALUE, "{}", rule);
}
void support(bool holds, const char* rule) {
  if (!holds) fail(CUDA_ERROR_NOT_SUPPORTED, "{}", rule);
}

cublasStatus_t library_call(const char* name, const std::function<void()>& body) {
  switch (entry_point(name, Needs::Context, body)) {
    case CUDA_SUCCESS: return CUBLAS_STATUS_SUCCESS;
    case CUDA_ERROR_INVALID_VALUE: return CUBLAS_STATUS_INVALID_VALUE;
    case CUDA_ERROR_NOT_SUPPORTED: return CUBLAS_STATUS_NOT_SUPPORTED;
    case CUDA_ERROR_NOT_INITIALIZED:
    case CUDA_ERROR_INVALID_CONTEXT:
    case CUDA_ERROR_INVALID_HANDLE: return CUBLAS_STATUS_NOT_INITIALIZED;
    default: return CUBLAS_STATUS_EXECUTION_FAILED;
  }
}

Matrix describe_matrix(const char* name, cublasLtMatrixLayout_t layout, int64_t operation, int64_t batches) {
  const Matrix matrix{name,
                      static_cast<cudaDataType>(attribute(layout, CUBLASLT_MATRIX_LAYOUT_TYPE)),
                      attribute(layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
                      attribute(layout, CUBLASLT_MATRIX_LAYOUT_COLS),
                      attribute(layout, CUBLASLT_MATRIX_LAYOUT_LD),
                      attribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
                      operation != CUBLAS_OP_N};
  require(operation >= CUBLAS_OP_N && operation <= CUBLAS_OP_C, "unknown transpose");
  support(attribute(layout, CUBLASLT_MATRIX_LAYOUT_ORDER) == CUBLASLT_ORDER_COL, "only column order is simulated");
  require(matrix.rows > 0 && matrix.columns > 0, "a matrix is empty");
  support(std::max({matrix.rows, matrix.columns, matrix.ld}) <= INT32_MAX, "a size does not fit in 32 bits");
  // The real one takes these, and in some versions gives wrong results (CUB-9572 in the toolkit's release notes).
  if (matrix.ld * matrix.element_bytes() > INT32_MAX)
    fail(CUDA_ERROR_LAUNCH_FAILED, "ld has more bytes than 32 bits count");
  require(matrix.ld >= matrix.rows, "ld must cover the rows");
  require(attribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) == batches, "the batch counts differ");
  return matrix;
}

void check_types(const Product& product, int64_t compute, int64_t scale) {
  const cudaDataType in = product.a.type, result = product.d.type;
  support(product.b.type == in, "A and B must share a type");
  require(product.c.type == result, "C and D must share a type");
  support(in == CUDA_R_32F || in == CUDA_R_64F || in == CUDA_R_16F || in == CUDA_R_16BF, "that type is not simulated");
  support(in != CUDA_R_16BF || device().architecture >= 80, "bfloat16 needs sm_80");
  support(result == in || (result == CUDA_R_32F && product.a.element_bytes() == 2), "no such pair of types");
  const bool is_double = compute == CUBLAS_COMPUTE_64F || compute == CUBLAS_COMPUTE_64F_PEDANTIC;
  const bool is_single = compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC ||
                         (compute == CUBLAS_COMPUTE_32F_FAST_TF32 && in == CUDA_R_32F);
  support(in == CUDA_R_64F ? is_double : is_single, "the compute type does not suit the data");
  support(scale == (is_double ? CUDA_R_64F : CUDA_R_32F), "the scale type does not suit the compute type");
}

void describe_epilogue(Product& product, cublasLtMatmulDesc_t operation) {
  const auto value = [&](cublasLtMatmulDescAttributes_t name) { return attribute(operation, name); };
  const int epilogue = product.epilogue = static_cast<int>(value(CUBLASLT_MATMUL_DESC_EPILOGUE));
  require(std::count(known_epilogues.begin(), known_epilogues.end(), epilogue) != 0, "unknown epilogue");
  support(!(epilogue & SumOfA) || !product.a.transposed, "BGRADA needs A untransposed");
  support(!(epilogue & SumOfB) || product.b.transposed, "BGRADB needs B transposed");
  const cudaDataType type = product.d.type;

  const int64_t length = epilogue & SumOfB ? product.n() : product.m();
  Matrix& bias = product.bias = {"bias", type, length, 1, length, value(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE)};
  bias.address = value(CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  require((bias.address != 0) == ((epilogue & (Bias | SumOfResult | SumOfA | SumOfB)) != 0),
          "the bias pointer must be set if and only if the epilogue has a bias");
  const int64_t bias_type = value(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
  support(bias_type == -1 || bias_type == type, "the bias must have D's type");
  require(bias.address % bias.element_bytes() == 0, "the bias is misaligned");

  Matrix& aux = product.aux = {"aux",
                               type,
                               product.m(),
                               product.n(),
                               value(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD),
                               value(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE)};
  aux.address = value(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER);
  require((aux.address != 0) == ((epilogue & Aux) != 0),
          "the aux pointer must be set if and only if the epilogue has one");
  if (aux.address == 0) return;
  const int64_t unit = product.has_mask() ? 128 : 8, aux_type = value(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE);
  require(aux.ld >= aux.rows && aux.ld % unit == 0 && aux.batch_stride % unit == 0,
          "the aux ld must cover the rows, and it and the stride be multiples of 128 bits (ReLU) or 8 elements (GELU)");
  support(aux_type == -1 || (aux_type == type && !product.has_mask()), "the aux type must be unset, or D's for GELU");
  require(aux.address % 16 == 0, "the aux buffer is misaligned");
  if (product.has_mask())
    aux = {"aux", CUDA_R_8U, (aux.rows + 7) / 8, aux.columns, aux.ld / 8, aux.batch_stride / 8, false, aux.address};
}

/// Whether two batches of an output share an element. They may interleave, as the heads of attention do.
bool batches_collide(const Matrix& matrix, int64_t batches) {
  const int64_t stride = std::abs(matrix.batch_stride);
  for (int64_t batch = 1; batch < batches && batch * stride < matrix.span(); ++batch) {
    const int64_t row = batch * stride % matrix.ld, column = batch * stride / matrix.ld;
    if (row < matrix.rows || (row + matrix.rows > matrix.ld && column + 1 < matrix.columns)) return true;
  }
  return false;
}

std::vector<const Matrix*> outputs(const Product& product) {
  std::vector<const Matrix*> result = {&product.d};
  if (product.epilogue & (SumOfResult | SumOfA | SumOfB)) result.push_back(&product.bias);
  if (product.epilogue & Aux && product.epilogue & (Relu | Gelu)) result.push_back(&product.aux);
  return result;
}

Product describe(cublasLtMatmulDesc_t operation, const std::array<cublasLtMatrixLayout_t, 4>& layouts) {
  require(operation && layouts[0] && layouts[1] && layouts[2] && layouts[3], "a descriptor is null");
  Product product;
  const int64_t batches = product.batches = attribute(layouts[3], CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
  require(batches >= 1, "the batch count must be positive");
  support(batches <= 65535, "more than 65535 batches");
  const Matrix& a = product.a =
      describe_matrix("A", layouts[0], attribute(operation, CUBLASLT_MATMUL_DESC_TRANSA), batches);
  const Matrix& b = product.b =
      describe_matrix("B", layouts[1], attribute(operation, CUBLASLT_MATMUL_DESC_TRANSB), batches);
  const Matrix& c = product.c =
      describe_matrix("C", layouts[2], attribute(operation, CUBLASLT_MATMUL_DESC_TRANSC), batches);
  product.d = describe_matrix("D", layouts[3], CUBLAS_OP_N, batches);
  support(!c.transposed, "C cannot be transposed");
  require((a.transposed ? a.columns : a.rows) == product.m() && (b.transposed ? b.rows : b.columns) == product.n() &&
              (b.transposed ? b.columns : b.rows) == product.k() && c.rows == product.m() && c.columns == product.n(),
          "the shapes do not agree");
  const int64_t compute = attribute(operation, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
  check_types(product, compute, attribute(operation, CUBLASLT_MATMUL_DESC_SCALE_TYPE));
  product.rounds_to_tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32 && device().architecture >= 80;
  support(attribute(operation, CUBLASLT_MATMUL_DESC_POINTER_MODE) <= CUBLASLT_POINTER_MODE_DEVICE,
          "vector scales are not simulated");
  describe_epilogue(product, operation);
  for (const Matrix* output : outputs(product))
    require(!batches_collide(*output, batches), "an output's batches overlap");
  return product;
}

bool has_algorithm(const Product& product) {
  const Algorithms offered = device().algorithms;
  const int epilogue = product.epilogue;
  if (offered == Algorithms::None || (offered == Algorithms::Plain && epilogue != CUBLASLT_EPILOGUE_DEFAULT))
    return false;
  return !(epilogue & (ReluDerivative | GeluDerivative) && product.k() == 1) &&
         !(epilogue & SumOfA && product.m() == 1) && !(epilogue & SumOfB && product.n() == 1);
}

/// The most demanding algorithm that the preference allows.
Algorithm choose(const Product& product, cublasLtMatmulPreference_t preference, int rank) {
  Algorithm algorithm;
  const std::array matrices = {&product.a, &product.b, &product.c, &product.d};
  for (int i = 0; i < 4; ++i) {
    const int64_t promised = attribute(
        preference, static_cast<cublasLtMatmulPreferenceAttributes_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i));
    const int64_t strides =
        (matrices[i]->ld | (product.batches > 1 ? matrices[i]->batch_stride : 0)) * matrices[i]->element_bytes();
    algorithm.alignments[i] = int64_t{1} << std::countr_zero(static_cast<uint64_t>(promised | strides | 16));
  }
  algorithm.epilogue = product.epilogue;
  algorithm.workspace_bytes = std::min<int64_t>(attribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES), 4096);
  algorithm.out_of_place = device().algorithms != Algorithms::InPlace;
  algorithm.offer = static_cast<int16_t>(device().algorithms);
  algorithm.rank = static_cast<int16_t>(rank);
  algorithm.splits = device().algorithms == Algorithms::WrongSplit && rank == 0 ? 2 : 1;
  return algorithm;
}

/// Strided matrices are compared only where the answer is certain: by their first columns, or if they are packed.
bool overlap(const Matrix& x, const Matrix& y, int64_t batches) {
  const auto end = [&](const Matrix& matrix) {
    int64_t solid = matrix.ld == matrix.rows ? matrix.span() : matrix.rows;
    if (solid == matrix.span() && matrix.batch_stride == solid) solid *= batches;
    return matrix.address + solid * matrix.element_bytes();
  };
  return &x != &y && y.address != 0 && x.address < end(y) && y.address < end(x);
}

void check_pointers(const Product& product, const Algorithm& algorithm) {
  const Matrix &c = product.c, &d = product.d;
  require(product.a.address && product.b.address && d.address, "A, B or D is null");
  const std::array matrices = {&product.a, &product.b, &c, &d};
  for (int i = 0; i < 4; ++i) {
    const Matrix& matrix = *matrices[i];
    const int64_t needed = std::max(algorithm.alignments[i], matrix.element_bytes());
    if ((matrix.address | matrix.ld * matrix.element_bytes() | matrix.start(product.batches > 1)) % needed != 0) {
      fail(CUDA_ERROR_NOT_SUPPORTED, "{} is misaligned: the algorithm needs {} bytes", matrix.name, needed);
    }
  }
  if (c.address != d.address && product.beta != 0) {
    require(c.address != 0, "C may be null only if beta is 0");
    require(!overlap(d, c, product.batches), "C and D overlap in part");
    support(algorithm.out_of_place, "this algorithm needs C and D to be one buffer");
  }
  for (const Matrix* output : outputs(product)) {
    for (const Matrix* other : {&product.a, &product.b, &product.bias, &product.aux}) {
      require(!overlap(*output, *other, product.batches), "an output overlaps another operand");
    }
  }
}

double read_scale(const void* value, bool is_double) {
  return is_double ? *static_cast<const double*>(value) : *static_cast<const float*>(value);
}

uint64_t address_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

struct StatusText {
  const char* name;
  const char* description;
};

StatusText status_text(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS: return {"CUBLAS_STATUS_SUCCESS", "success"};
    case CUBLAS_STATUS_NOT_INITIALIZED: return {"CUBLAS_STATUS_NOT_INITIALIZED", "no handle or no context"};
    case CUBLAS_STATUS_INVALID_VALUE: return {"CUBLAS_STATUS_INVALID_VALUE", "invalid argument"};
    case CUBLAS_STATUS_NOT_SUPPORTED: return {"CUBLAS_STATUS_NOT_SUPPORTED", "not supported"};
    case CUBLAS_STATUS_EXECUTION_FAILED: return {"CUBLAS_STATUS_EXECUTION_FAILED", "the work could not be launched"};
    default: return {"<unknown>", "unknown status"};
  }
}

}  // namespace
}  // namespace warmfuse::simulator

using namespace warmfuse::simulator;

const char* cublasLtGetStatusName(cublasStatus_t status) { return status_text(status).name; }
const char* cublasLtGetStatusString(cublasStatus_t status) { return status_text(status).description; }
size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return library_call(__func__, [&] {
    forbid_during_capture();
    out(handle) = Libraries::all().add(std::make_shared<Library>());
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return library_call(__func__, [&] {
    forbid_during_capture();
    synchronize_device();
    Libraries::all().remove(handle);
  });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  return library_call(__func__, [&] {
    Libraries::all().at(handle);
    require(preference && wanted > 0 && results, "no preference, or no room for a result");
    const Product product = describe(operation, {a, b, c, d});
    const Algorithms offer = device().algorithms;
    const int offered = offer == Algorithms::Several ? 3 : offer == Algorithms::WrongSplit ? 2 : 1;
    out(count) = has_algorithm(product) ? std::min(wanted, offered) : 0;
    for (int rank = 0; rank < *count; ++rank) {
      const Algorithm algorithm = choose(product, preference, rank);
      results[rank] = {std::bit_cast<cublasLtMatmulAlgo_t>(algorithm),
                       static_cast<size_t>(algorithm.workspace_bytes),
                       CUBLAS_STATUS_SUCCESS,
                       1,
                       {}};
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoCapGetAttribute(const cublasLtMatmulAlgo_t* opaque,
                                                 cublasLtMatmulAlgoCapAttributes_t name, void* buffer, size_t size,
                                                 size_t* written) {
  if (!opaque || opaque->data[0] != Algorithm::valid) return CUBLAS_STATUS_INVALID_VALUE;
  const auto algorithm = std::bit_cast<Algorithm>(*opaque);
  const auto give = [&](int64_t value) { return give_attribute(value, 4, buffer, size, written); };
  switch (name) {
    case CUBLASLT_ALGO_CAP_STRIDED_BATCH_SUPPORT: return give(1);
    case CUBLASLT_ALGO_CAP_OUT_OF_PLACE_RESULT_SUPPORT: return give(algorithm.out_of_place);
    case CUBLASLT_ALGO_CAP_EPILOGUE_MASK: return give(algorithm.epilogue | CUBLASLT_EPILOGUE_DEFAULT);
    case CUBLASLT_ALGO_CAP_POINTER_MODE_MASK:
      return give(CUBLASLT_POINTER_MODE_MASK_HOST | CUBLASLT_POINTER_MODE_MASK_DEVICE);
    case CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES:
    case CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_B_BYTES:
    case CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_C_BYTES:
    case CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_D_BYTES:
      return give(algorithm.alignments[name - CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES]);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* opaque,
                                                    cublasLtMatmulAlgoConfigAttributes_t name, void* buffer,
                                                    size_t size, size_t* written) {
  if (!opaque || opaque->data[0] != Algorithm::valid) return CUBLAS_STATUS_INVALID_VALUE;
  if (name != CUBLASLT_ALGO_CONFIG_SPLITK_NUM) return CUBLAS_STATUS_NOT_SUPPORTED;
  return give_attribute(std::bit_cast<Algorithm>(*opaque).splits, 4, buffer, size, written);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* opaque, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  return library_call(__func__, [&] {
    Libraries::all().at(handle);
    Product product = describe(operation, {a_layout, b_layout, c_layout, d_layout});
    product.a.address = address_of(a);
    product.b.address = address_of(b);
    product.c.address = address_of(c);
    product.d.address = address_of(d);
    product.has_exact_relu = device().algorithms == Algorithms::ExactRelu;

    const bool is_double = product.d.type == CUDA_R_64F;
    const bool scales_on_device =
        attribute(operation, CUBLASLT_MATMUL_DESC_POINTER_MODE) == CUBLASLT_POINTER_MODE_DEVICE;
    require(alpha && beta, "alpha or beta is null");
    require(scales_on_device ||
                !(Memory::is_device_address(address_of(alpha)) || Memory::is_device_address(address_of(beta))),
            "alpha or beta is on the device, and the pointer mode is for the host");
    product.alpha = scales_on_device ? 1 : read_scale(alpha, is_double);
    product.beta = scales_on_device ? 1 : read_scale(beta, is_double);

    const auto algorithm = opaque ? std::bit_cast<Algorithm>(*opaque) : Algorithm{.epilogue = product.epilogue};
    require(algorithm.tag == Algorithm::valid, "the algorithm did not come from the heuristic");
    support(algorithm.epilogue == product.epilogue, "the algorithm was chosen for another epilogue");
    support(opaque || has_algorithm(product), "there is no algorithm");
    support(device().algorithms != Algorithms::Late || product.epilogue == CUBLASLT_EPILOGUE_DEFAULT,
            "the epilogue is refused");
    require(c != d || c_layout == d_layout, "in place, C and D need the same descriptor");
    check_pointers(product, algorithm);
    const auto offer = static_cast<Algorithms>(algorithm.offer);
    product.has_wrong_bias = offer == Algorithms::WrongBias;
    // As 6580689 in the toolkit's release notes has it, for a kernel whose step is 8.
    const bool splits_wrongly = product.k() % algorithm.splits != 0 && product.k() / algorithm.splits % 8 == 0;
    product.loses_last_term = splits_wrongly || (offer == Algorithms::Several && algorithm.rank == 1);
    Conduct conduct;
    if (offer == Algorithms::Several) conduct.milliseconds = std::array{0.3, 0.1, 0.2}.at(algorithm.rank);
    if (device().conduct) conduct = device().conduct({.epilogue = product.epilogue, .rank = algorithm.rank});
    require(workspace || workspace_bytes == 0, "the workspace is null and has a size");
    require(address_of(workspace) % 256 == 0, "the workspace must be aligned to 256 bytes");
    require(workspace_bytes >= static_cast<size_t>(algorithm.workspace_bytes),
            "the workspace is too small for the algorithm");

    enqueue(stream, {Node::Matmul,
                     [=]() mutable {
                       const Memory& memory = device().memory;
                       if (device().is_dry) return compute_corner(product, memory);
                       if (scales_on_device) {
                         product.alpha = read_scale(memory.read(address_of(alpha), is_double ? 8 : 4), is_double);
                         product.beta = read_scale(memory.read(address_of(beta), is_double ? 8 : 4), is_double);
                       }
                       if (workspace_bytes > 0) {
                         memory.at(address_of(workspace)).offset_of(address_of(workspace), workspace_bytes);
                         memory.write(address_of(workspace), algorithm.workspace_bytes, ByteState::Unwritten);
                       }
                       compute(product, memory);
                     },
                     true, conduct});
    ++device().counters.matmuls;
    ++device().counters.matmuls_by_epilogue[product.epilogue];
  });
}
