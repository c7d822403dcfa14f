#pragma once

#include "jit/build.h"

namespace warmfuse::exec::cpu {

/// An instruction for each task, chain or wave, and one for each late copy.
Built lower_tasks(const Planned& planned);

}  // namespace warmfuse::exec::cpu
