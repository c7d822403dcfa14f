#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "ir/oracle.h"
#include "runtime/array.h"

namespace warmfuse::runtime {

struct Compiled;

/// While one lives, the oracle computes every program of this thread in place of generated code.
class OracleScope {
 public:
  OracleScope();
  OracleScope(const OracleScope&) = delete;
  OracleScope& operator=(const OracleScope&) = delete;
  ~OracleScope();

  static bool active();
};

/// Computes a program's outputs, and writes its updates.
std::vector<Array> run_on_oracle(const ir::Program& program, std::span<const exec::Address> inputs,
                                 std::span<const Bits> scalars);

/// Runs a program both ways without changing its inputs. It warns of the first op that makes a NaN and, if the
/// results differ, of the first op that does.
void check_against_oracle(const Compiled& compiled, std::string_view name, std::span<const Array> inputs,
                          std::span<const Bits> scalars);

}  // namespace warmfuse::runtime
