#pragma once

#include <functional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "warmfuse/tensor.h"

namespace warmfuse::test {

/// One use of a primitive, on matrices that share a shape and a dtype.
struct PrimitiveCase {
  std::string name;
  ir::Op op;
  int operands;
  std::function<ir::Value(std::span<const ir::Value>)> build;

  bool takes(DType dtype) const;
  /// Records the primitive on `inputs`, as an op would.
  Tensor operator()(const Tensors& inputs) const;

  friend void PrintTo(const PrimitiveCase& primitive, std::ostream* stream) { *stream << primitive.name; }
};

const std::vector<DType>& all_dtypes();
const std::vector<PrimitiveCase>& primitive_cases();

}  // namespace warmfuse::test
