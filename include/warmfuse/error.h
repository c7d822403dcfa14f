#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)

namespace warmfuse {

/// A fault in the caller's input. The message opens with the op and quotes the values.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A fault in warmfuse itself.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace warmfuse

#pragma GCC visibility pop
