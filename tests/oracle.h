#pragma once

namespace warmfuse::test {

/// While one lives, the oracle computes every program of this thread in place of generated code.
class OracleScope {
 public:
  OracleScope();
  OracleScope(const OracleScope&) = delete;
  OracleScope& operator=(const OracleScope&) = delete;
  ~OracleScope();

  static bool active();

 private:
  bool was_active_;
};

}  // namespace warmfuse::test
