#include "warmfuse/autocast.h"

#include <utility>

#include "runtime/ops/common.h"

namespace warmfuse {
namespace {

thread_local bool enabled_here = false;

Tensor convert(const Tensor& x, DType from, DType to) {
  return enabled_here && x.defined() && x.dtype() == from ? x.to(to) : x;
}

}  // namespace

bool is_autocast_enabled() { return enabled_here; }
Autocast::Autocast(bool enabled) : previous_(std::exchange(enabled_here, enabled)) {}
Autocast::~Autocast() { enabled_here = previous_; }

Tensor ops::autocast_down(const Tensor& x) {
  return convert(convert(x, DType::Float16, DType::BFloat16), DType::Float32, DType::BFloat16);
}
Tensor ops::autocast_up(const Tensor& x) {
  return convert(convert(x, DType::Float16, DType::Float32), DType::BFloat16, DType::Float32);
}

}  // namespace warmfuse
