#include "warmfuse/nn/layers.h"

#include "runtime/ops/common.h"
#include "runtime/record/record.h"

namespace warmfuse::nn {

// The one option that can be changed, so the one that a capture must watch.
Dropout::Dropout(double p, DropoutMode mode)
    : tracked_p_(std::make_unique<runtime::Tracked>("a dropout probability", p)) {
  set_mode(mode);
  build(p);
}

Dropout::~Dropout() = default;

Tensor Dropout::forward(const Tensor& x) const {
  tracked_p_->watch();
  return definitions::Dropout::forward(x);
}

double Dropout::p() const { return tracked_p_->get(); }

void Dropout::set_p(double p) {
  ops::check_probability("Dropout", p);
  tracked_p_->set(p);
  create(p);
}

}  // namespace warmfuse::nn
