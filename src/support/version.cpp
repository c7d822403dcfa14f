#include "warmfuse/version.h"

namespace warmfuse {

std::string_view version() { return WARMFUSE_VERSION; }

}  // namespace warmfuse
