#pragma once

#include <optional>

#include "warmfuse/precision.h"

namespace warmfuse {

/// Until the end of the scope, this thread has a precision of its own. The back end of torch.compile takes PyTorch's
/// so.
class PrecisionScope {
 public:
  explicit PrecisionScope(Float32MatmulPrecision precision);
  PrecisionScope(const PrecisionScope&) = delete;
  PrecisionScope& operator=(const PrecisionScope&) = delete;
  ~PrecisionScope();

 private:
  std::optional<Float32MatmulPrecision> outer_;
};

}  // namespace warmfuse
