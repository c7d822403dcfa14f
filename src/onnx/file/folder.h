#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace warmfuse::onnx {

/// The folder of a model, from which alone its external data is read.
class ModelFolder {
 public:
  explicit ModelFolder(const std::filesystem::path& model);

  /// `bytes` bytes of the file at the relative `location`.
  std::vector<std::byte> read(const std::string& location, std::int64_t offset, std::int64_t bytes);

 private:
  std::filesystem::path resolve(const std::string& location) const;

  std::filesystem::path folder_;
  /// Where the model's file really is. In a cache of downloads it and its data are links into one other folder.
  std::filesystem::path real_folder_;
  /// By device and inode.
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::int64_t> bytes_read_;
};

}  // namespace warmfuse::onnx
