#pragma once

#include <string>
#include <string_view>

#include "runtime/record/record.h"
#include "runtime/record/recorder.h"
#include "support/error.h"

namespace warmfuse::optim {

/// A hyperparameter's value. It lies in a tensor, so that a write to its entry in a state dict reaches it, but steps
/// read it on the host.
class HostNumber {
 public:
  HostNumber(std::string_view name, double value)
      : name_(name),
        state_(runtime::make_state({}, DType::Float64, value, Device::cpu())),
        tracked_(name, [state = state_] { return read(state); }) {}

  const Tensor& state() const { return state_; }
  double get() const { return tracked_.get(); }
  void set(double value) const {
    if (get() == value) return;
    runtime::forbid_replay(fmt::format("it changes {}", name_));
    runtime::Storage& storage = *state_.impl()->storage;
    storage.unshare();
    *reinterpret_cast<double*>(storage.array.data()) = value;
  }

 private:
  static double read(const Tensor& state) {
    const runtime::Storage& storage = *state.impl()->storage;
    if (storage.is_pending() || storage.has_failed()) return state.item<double>();
    return *reinterpret_cast<const double*>(storage.array.data());
  }

  std::string name_;
  Tensor state_;
  runtime::Tracked tracked_;
};

}  // namespace warmfuse::optim
