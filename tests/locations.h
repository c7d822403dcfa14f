// Where tests find their data and the programs that they run. Tests that were moved to another host are given
// WARMFUSE_TEST_ROOT, a folder that holds the data under its path in the repository, and the programs in bin/.
#pragma once

#include <cstdlib>
#include <string>

namespace warmfuse::test {

inline std::string source_path(const std::string& name) {
  const char* root = std::getenv("WARMFUSE_TEST_ROOT");
  return (root ? root : WARMFUSE_SOURCE_DIR) + ('/' + name);
}

inline std::string program_path(const std::string& name) {
  return std::getenv("WARMFUSE_TEST_ROOT") ? source_path("bin/" + name) : WARMFUSE_BIN_DIR "/" + name;
}

}  // namespace warmfuse::test
