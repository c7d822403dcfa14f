#pragma once

namespace warmfuse {

namespace exec {
class Core;
}
namespace ir {
struct Program;
}

namespace tools {

/// While one lives, the oracle computes every program of this thread in place of generated code.
class OracleScope {
 public:
  OracleScope();
  OracleScope(const OracleScope&) = delete;
  OracleScope& operator=(const OracleScope&) = delete;
  ~OracleScope();

  static bool active();

 private:
  exec::Core (*outer_)(const ir::Program&);
};

}  // namespace tools
}  // namespace warmfuse
