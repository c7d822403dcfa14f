// Stands in for the files named mpi* where MPI is missing.

#include "jit/ranks/network.h"
#include "support/error.h"
#include "support/settings.h"

namespace warmfuse::exec::ranks::network {
namespace {

[[noreturn]] void refuse_ranks() {
  fail("this process is one of {} ranks, but this warmfuse was built without MPI", settings().ranks);
}

}  // namespace

Group join(int /*id*/) { refuse_ranks(); }
Group split(const Group& /*parent*/, int /*color*/, int /*key*/, int /*id*/) { refuse_ranks(); }
bool allows_threads() { return false; }
// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps it.
Pending start(Message /*message*/, const std::byte* /*from*/, std::byte* /*to*/) { refuse_ranks(); }
void wait(const Pending& /*pending*/) { refuse_ranks(); }

}  // namespace warmfuse::exec::ranks::network
