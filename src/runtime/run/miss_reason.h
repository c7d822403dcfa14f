#pragma once

#include <vector>

#include "ir/program.h"
#include "runtime/run/counters.h"

namespace warmfuse::runtime {

/// For the program of an eager op.
MissReason eager_miss(const ir::Program& program);

/// What sets `program` apart from the nearest of the account's recent programs, which it then joins.
/// `arguments` has the argument number of each of its inputs, or -1.
MissReason remember_miss(Account& account, ir::Program program, std::vector<int> arguments);

}  // namespace warmfuse::runtime
