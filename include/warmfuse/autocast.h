#pragma once

#pragma GCC visibility push(default)

namespace warmfuse {

/// Whether this thread is inside an enabled `Autocast` scope.
bool is_autocast_enabled();

/// Mixed precision on this thread, until the end of the scope: `matmul`, `linear` and attention round their float32 and
/// float16 operands to bfloat16, accumulate in float32 and return bfloat16, and losses return float32. Parameters and
/// their gradients stay float32.
class Autocast {
 public:
  /// With false, it lifts an outer scope.
  [[nodiscard]] explicit Autocast(bool enabled = true);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  bool previous_;
};

}  // namespace warmfuse

#pragma GCC visibility pop
