#include "support/precision.h"

#include <atomic>
#include <utility>

namespace warmfuse {
namespace {

constinit std::atomic process_precision = Float32MatmulPrecision::Highest;
constinit thread_local std::optional<Float32MatmulPrecision> thread_precision;

}  // namespace

void set_float32_matmul_precision(Float32MatmulPrecision precision) { process_precision = precision; }

Float32MatmulPrecision get_float32_matmul_precision() { return thread_precision.value_or(process_precision); }

PrecisionScope::PrecisionScope(Float32MatmulPrecision precision) : outer_(std::exchange(thread_precision, precision)) {}

PrecisionScope::~PrecisionScope() { thread_precision = outer_; }

}  // namespace warmfuse
