#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cstdlib>
#include <string>
#include <utility>

#include "locations.h"
#include "temporary_folder.h"

namespace warmfuse::test {

/// Runs a program inside a folder of its own.
class Command : public ::testing::Test {
 protected:
  explicit Command(std::string program) : program_(std::move(program)) {}

  /// What the program prints to both streams; it must exit with `status`.
  std::string run(const std::string& arguments, int status = 0) const {
    return run_program(program_, arguments, status);
  }

  std::string run_program(const std::string& program, const std::string& arguments, int status = 0) const {
    const std::string line = "cd '" + folder.path().string() + "' && " + environment + " '" + program_path(program) +
                             "' " + arguments + " >output 2>&1";
    const int result = std::system(line.c_str());  // NOLINT(bugprone-command-processor): the test wants a shell.
    std::string output = read_bytes(folder / "output");
    EXPECT_TRUE(WIFEXITED(result) && WEXITSTATUS(result) == status) << arguments << ": " << result << '\n' << output;
    return output;
  }

  TemporaryFolder folder;
  std::string environment;

 private:
  std::string program_;
};

}  // namespace warmfuse::test
