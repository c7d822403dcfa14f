#pragma once

#include <nanobind/nanobind.h>

namespace warmfuse::python {

void bind_onnx(nanobind::module_& core);

}  // namespace warmfuse::python
