#include "support/error.h"

namespace warmfuse {

void throw_error(const std::string& message) { throw Error(message); }

void throw_internal_error(const std::string& message) { throw InternalError("internal error in warmfuse: " + message); }

}  // namespace warmfuse
