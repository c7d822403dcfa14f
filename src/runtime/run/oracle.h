#pragma once

#include <span>
#include <vector>

#include "ir/oracle.h"
#include "runtime/tensor/array.h"

// Running recorded programs on the oracle.
namespace warmfuse::runtime {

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

/// The elements of every node of a program that has no dead code.
ir::PerNode<ir::Elements> values_by_oracle(const ir::Program& live, std::span<const exec::Address> inputs,
                                           std::span<const Bits> scalars);
/// The ids of those nodes.
std::vector<ir::Id> all_nodes(const ir::Program& program);

}  // namespace warmfuse::runtime
