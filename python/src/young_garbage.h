#pragma once

#include <nanobind/nanobind.h>

namespace warmfuse::python {

/// Keeps all that a body makes in the youngest generation, and collects that at the end: a tensor that only a dead
/// cycle holds would seem to have been kept in an outside variable.
class YoungGarbage {
 public:
  YoungGarbage() : was_enabled_(PyGC_Disable() != 0) {}
  YoungGarbage(const YoungGarbage&) = delete;
  YoungGarbage& operator=(const YoungGarbage&) = delete;
  ~YoungGarbage() {
    if (was_enabled_) PyGC_Enable();
  }

  static void collect() { nanobind::module_::import_("gc").attr("collect")(0); }

 private:
  bool was_enabled_;
};

}  // namespace warmfuse::python
