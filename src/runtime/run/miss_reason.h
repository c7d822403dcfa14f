#pragma once

#include <string>

#include "ir/program.h"
#include "runtime/run/counters.h"
#include "support/function_ref.h"

namespace warmfuse::runtime {

/// What sets `program` apart from the nearest of the account's recent programs.
/// `argument_of` gives the argument number of the input at a position, or -1.
std::string miss_reason(const ir::Program& program, const Account* account, FunctionRef<int(int)> argument_of);

/// Keeps a program that missed, to compare later ones with.
void remember_miss(Account& account, ir::Program program);

}  // namespace warmfuse::runtime
