#include "support/error.h"

namespace warmfuse {

void throw_error(fmt::string_view format, fmt::format_args args) { throw Error(fmt::vformat(format, args)); }

void throw_internal_error(fmt::string_view format, fmt::format_args args) {
  throw InternalError("internal error in warmfuse: " + fmt::vformat(format, args));
}

}  // namespace warmfuse
