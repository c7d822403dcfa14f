#include "warmfuse/autocast.h"

#include "runtime/ops/common.h"

namespace warmfuse {
namespace {

Tensor convert(const Tensor& x, DType from, DType to) { return x.defined() && x.dtype() == from ? x.to(to) : x; }

}  // namespace

Tensor ops::autocast_down(const Tensor& x) {
  if (!is_autocast_enabled()) return x;
  return convert(convert(x, DType::Float16, DType::BFloat16), DType::Float32, DType::BFloat16);
}
Tensor ops::autocast_up(const Tensor& x) {
  if (!is_autocast_enabled()) return x;
  return convert(convert(x, DType::Float16, DType::Float32), DType::BFloat16, DType::Float32);
}

}  // namespace warmfuse
