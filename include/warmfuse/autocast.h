#pragma once

#include <optional>

#include "warmfuse/dtype.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// Whether this thread is inside an enabled `Autocast` scope.
bool is_autocast_enabled();
/// The dtype of that scope, if there is one.
std::optional<DType> autocast_dtype();

/// Mixed precision on this thread, until the end of the scope: `matmul`, `linear` and attention round their operands,
/// unless those are float64, to a 16-bit dtype, accumulate in float32 and return that dtype, and losses return float32.
/// Parameters and their gradients stay float32.
class Autocast {
 public:
  /// To the dtype of an outer scope, or else to bfloat16. With false, it lifts an outer scope.
  [[nodiscard]] explicit Autocast(bool enabled = true);
  /// To bfloat16 or float16. With float16, ops whose results easily leave its range, such as `exp`, `pow`, `sum`,
  /// `softmax` and the norms, return float32 too, and training needs a `GradScaler`.
  [[nodiscard]] explicit Autocast(DType dtype, bool enabled = true);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  std::optional<DType> previous_;
};

}  // namespace warmfuse

#pragma GCC visibility pop
