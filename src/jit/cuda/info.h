#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace warmfuse::exec::cuda {

/// The environment of the interpreter that has loaded warmfuse, which need not be the shell's active one.
struct PythonFolders {
  std::filesystem::path prefix;
  std::vector<std::filesystem::path> packages;
};
/// Has NVIDIA's libraries looked for there too. Call it before any GPU is used.
void search_python_folders(PythonFolders folders);

/// A line for each library and each GPU, or for why there is none. It does not throw.
std::vector<std::string> describe_devices();

}  // namespace warmfuse::exec::cuda
