#pragma once

#include "../tools/selftest/oracle_scope.h"

namespace warmfuse::test {

using tools::OracleScope;

}  // namespace warmfuse::test
