#pragma once

#include <memory>

#include "jit/ranks/message.h"

// All that the rest of warmfuse knows of MPI. Ranks that disagree, wait for each other, or keep another waiting
// for longer than WARMFUSE_TIMEOUT_S, end the job.
namespace warmfuse::exec::ranks::network {

/// These make the group of that id.
Group join(int id);
Group split(const Group& parent, int color, int key, int id);

/// For a rank that is about to exit with an error: makes sure that the launcher ends the job. It may not return.
void end_others(int status);

/// Whether a second thread may exchange too. It may unless the program has started MPI itself, for one thread.
bool allows_threads();

struct Operation;
using Pending = std::shared_ptr<Operation>;

/// Starts an exchange of host memory, which goes on beside the caller. `from` and `to` may be the same for an
/// AllReduce or a FromRoot. A Send takes a copy and returns null: nobody waits for it.
Pending start(Message message, const std::byte* from, std::byte* to);
void wait(const Pending& pending);

}  // namespace warmfuse::exec::ranks::network
