#pragma once

#pragma GCC visibility push(default)

namespace warmfuse {

/// Whether ops on this thread record history.
bool is_grad_enabled();

/// Switches the recording of history on this thread, until the end of the scope.
class GradMode {
 public:
  [[nodiscard]] explicit GradMode(bool enabled);
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode();

 private:
  bool previous_;
};

/// `auto guard = wf::no_grad();` switches gradients off until the end of the scope.
[[nodiscard]] inline GradMode no_grad() { return GradMode(false); }

}  // namespace warmfuse

#pragma GCC visibility pop
