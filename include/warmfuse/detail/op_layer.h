#pragma once

#include <tuple>
#include <utility>

#include "warmfuse/nn/module.h"

#pragma GCC visibility push(default)

// A layer without parameters needs no definition: in each language it only keeps the last arguments of an op.
namespace warmfuse::detail {

/// A module that calls `op` with its inputs, and then with the options that it was made with.
template <auto op, class... Options>
class OpLayer : public nn::ModuleOf<OpLayer<op, Options...>> {
 public:
  template <class... Inputs>
  Tensor forward(const Inputs&... inputs) const {
    return std::apply([&](const Options&... options) { return op(inputs..., options...); }, options_);
  }

 protected:
  explicit OpLayer(const Options&... options) : options_(options...) {}

  auto& first_option() { return std::get<0>(options_); }

 private:
  std::tuple<Options...> options_;
};

/// The same for an op whose last argument says whether the module is in training.
template <auto op, class... Options>
class TrainingOpLayer : public nn::ModuleOf<TrainingOpLayer<op, Options...>> {
 public:
  Tensor forward(const Tensor& x) const {
    return std::apply([&](const Options&... options) { return op(x, options..., this->is_training()); }, options_);
  }

 protected:
  explicit TrainingOpLayer(const Options&... options) : options_(options...) {}

 private:
  std::tuple<Options...> options_;
};

}  // namespace warmfuse::detail

#pragma GCC visibility pop
