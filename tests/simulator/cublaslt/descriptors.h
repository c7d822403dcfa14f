// The three descriptors. Each keeps one attribute in each word of the library's opaque struct.
#pragma once

#include <cublasLt.h>

#include <cstdint>

namespace warmfuse::simulator {

/// A 4-byte attribute is extended by its sign.
int64_t attribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name);
int64_t attribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name);
int64_t attribute(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name);

/// Answers a query for an attribute of `bytes` bytes. A size of 0 asks only for the size.
cublasStatus_t give_attribute(int64_t value, size_t bytes, void* buffer, size_t size, size_t* written);

}  // namespace warmfuse::simulator
