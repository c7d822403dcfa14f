#pragma once

#include <nanobind/stl/variant.h>

#include <cstdint>
#include <variant>
#include <vector>

#include "binding.h"
#include "warmfuse/placement.h"

namespace warmfuse::python {

/// The lengths of sequences, which PyTorch takes in either form.
using Lengths = std::variant<Tensor, std::vector<std::int64_t>>;

inline Tensor lengths_tensor(const Lengths& lengths) {
  if (const Tensor* const given = std::get_if<Tensor>(&lengths)) return *given;
  const DeviceScope on_cpu(Device::cpu());
  return tensor(std::get<1>(lengths));
}

}  // namespace warmfuse::python
