#include "simulator/cublaslt/descriptors.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace warmfuse::simulator {
namespace {

struct Attribute {
  int name;
  size_t bytes;
  int64_t initial = 0;
};

constexpr auto layout_attributes = std::to_array<Attribute>({
    {CUBLASLT_MATRIX_LAYOUT_TYPE, 4},
    {CUBLASLT_MATRIX_LAYOUT_ROWS, 8},
    {CUBLASLT_MATRIX_LAYOUT_COLS, 8},
    {CUBLASLT_MATRIX_LAYOUT_LD, 8},
    {CUBLASLT_MATRIX_LAYOUT_ORDER, 4, CUBLASLT_ORDER_COL},
    {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 4, 1},
    {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 8},
});

constexpr auto operation_attributes = std::to_array<Attribute>({
    {CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, 4},
    {CUBLASLT_MATMUL_DESC_SCALE_TYPE, 4},
    {CUBLASLT_MATMUL_DESC_POINTER_MODE, 4, CUBLASLT_POINTER_MODE_HOST},
    {CUBLASLT_MATMUL_DESC_TRANSA, 4, CUBLAS_OP_N},
    {CUBLASLT_MATMUL_DESC_TRANSB, 4, CUBLAS_OP_N},
    {CUBLASLT_MATMUL_DESC_TRANSC, 4, CUBLAS_OP_N},
    {CUBLASLT_MATMUL_DESC_EPILOGUE, 4, CUBLASLT_EPILOGUE_DEFAULT},
    {CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, 8},
    {CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, 4, -1},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, 8},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, 8},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE, 8},
    {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE, 4, -1},
    {CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, 4},
});

constexpr auto preference_attributes = std::to_array<Attribute>({
    {CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 8},
    {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 4, CUBLASLT_REDUCTION_SCHEME_MASK},
    {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 4, 256},
    {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 4, 256},
    {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 4, 256},
    {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 4, 256},
});

constexpr const auto& attributes_of(const cublasLtMatrixLayoutOpaque_t*) { return layout_attributes; }
constexpr const auto& attributes_of(const cublasLtMatmulDescOpaque_t*) { return operation_attributes; }
constexpr const auto& attributes_of(const cublasLtMatmulPreferenceOpaque_t*) { return preference_attributes; }

template <class Opaque>
size_t position(const Opaque* descriptor, int name) {
  const auto& table = attributes_of(descriptor);
  return std::find_if(table.begin(), table.end(), [&](const Attribute& entry) { return entry.name == name; }) -
         table.begin();
}

/// `first` gives the values of the attributes that lead the table.
template <class Opaque>
cublasStatus_t create(Opaque** descriptor, std::initializer_list<int64_t> first) {
  static_assert(std::size(Opaque{}.data) >= attributes_of(static_cast<Opaque*>(nullptr)).size());
  if (!descriptor) return CUBLAS_STATUS_INVALID_VALUE;
  *descriptor = new Opaque{};
  const auto& table = attributes_of(*descriptor);
  for (size_t i = 0; i < table.size(); ++i)
    (*descriptor)->data[i] = i < first.size() ? first.begin()[i] : table[i].initial;
  return CUBLAS_STATUS_SUCCESS;
}

template <class Opaque>
cublasStatus_t destroy(Opaque* descriptor) {
  delete descriptor;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t unknown_attribute(int name) {
  fmt::print(stderr, "simulator: cuBLASLt attribute {} is not simulated\n", name);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

/// As in the real library, the size is checked and the value is not.
template <class Opaque>
cublasStatus_t set(Opaque* descriptor, int name, const void* buffer, size_t size) {
  const size_t at = position(descriptor, name);
  if (at == attributes_of(descriptor).size()) return unknown_attribute(name);
  if (!descriptor || !buffer || size != attributes_of(descriptor)[at].bytes) return CUBLAS_STATUS_INVALID_VALUE;
  int64_t value = 0;
  std::memcpy(&value, buffer, size);
  descriptor->data[at] = size == 4 ? static_cast<int32_t>(value) : value;
  return CUBLAS_STATUS_SUCCESS;
}

template <class Opaque>
cublasStatus_t get(Opaque* descriptor, int name, void* buffer, size_t size, size_t* written) {
  const size_t at = position(descriptor, name);
  if (at == attributes_of(descriptor).size()) return unknown_attribute(name);
  if (!descriptor) return CUBLAS_STATUS_INVALID_VALUE;
  return give_attribute(descriptor->data[at], attributes_of(descriptor)[at].bytes, buffer, size, written);
}

}  // namespace

int64_t attribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name) {
  return layout->data[position(layout, name)];
}
int64_t attribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name) {
  return operation->data[position(operation, name)];
}
int64_t attribute(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name) {
  return preference->data[position(preference, name)];
}

cublasStatus_t give_attribute(int64_t value, size_t bytes, void* buffer, size_t size, size_t* written) {
  if (size == 0 ? !written : !buffer || size != bytes) return CUBLAS_STATUS_INVALID_VALUE;
  if (size != 0) std::memcpy(buffer, &value, bytes);
  if (written) *written = bytes;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace warmfuse::simulator

using namespace warmfuse::simulator;

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t ld) {
  return create(layout, {type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), ld});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name,
                                                const void* buffer, size_t size) {
  return set(layout, name, buffer, size);
}
cublasStatus_t cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name,
                                                void* buffer, size_t size, size_t* written) {
  return get(layout, name, buffer, size, written);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return create(operation, {compute, scale});
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroy(operation); }
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                                              const void* buffer, size_t size) {
  return set(operation, name, buffer, size);
}
cublasStatus_t cublasLtMatmulDescGetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                                              void* buffer, size_t size, size_t* written) {
  return get(operation, name, buffer, size, written);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) { return create(preference, {}); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return destroy(preference); }
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void* buffer,
                                                    size_t size) {
  return set(preference, name, buffer, size);
}
cublasStatus_t cublasLtMatmulPreferenceGetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name, void* buffer,
                                                    size_t size, size_t* written) {
  return get(preference, name, buffer, size, written);
}
