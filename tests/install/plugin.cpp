// Uses the shared library from another, whose own symbols are hidden.

#include <warmfuse/warmfuse.h>

#include <cmath>

namespace wf = warmfuse;

/// 0 if a kernel can call the maths library, and an error can be caught by its type.
extern "C" [[gnu::visibility("default")]] int run() {
  if (std::abs(wf::sin(wf::tensor({1.0})).item<double>() - std::sin(1.0)) > 1e-15) return 1;
  try {
    wf::matmul(wf::ones({2, 3}), wf::ones({2, 3}));
  } catch (const wf::Error&) {
    return 0;
  }
  return 1;
}
