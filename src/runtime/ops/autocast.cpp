#include "warmfuse/autocast.h"

#include "runtime/ops/common.h"

namespace warmfuse {
namespace {

Tensor convert(const Tensor& x, DType from, DType to) { return x.defined() && x.dtype() == from ? x.to(to) : x; }

}  // namespace

Tensor ops::autocast_down(const Tensor& x) {
  const std::optional<DType> dtype = autocast_dtype();
  return dtype && x.defined() && widened(x.dtype()) == DType::Float32 ? x.to(*dtype) : x;
}

Tensor ops::autocast_range(const Tensor& x) {
  return autocast_dtype() == DType::Float16 ? convert(x, DType::Float16, DType::Float32) : x;
}

Tensor ops::autocast_up(const Tensor& x) {
  if (!is_autocast_enabled()) return x;
  return convert(convert(x, DType::Float16, DType::Float32), DType::BFloat16, DType::Float32);
}

}  // namespace warmfuse
