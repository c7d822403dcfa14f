#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace warmfuse::onnx {

/// The folder of a model, from which alone its external data is read.
class ModelFolder {
 public:
  explicit ModelFolder(const std::filesystem::path& model);

  /// `bytes` bytes of the file at the relative `location`.
  std::vector<std::byte> read(const std::string& location, std::int64_t offset, std::int64_t bytes);
  /// The real paths of those that have been read.
  const std::set<std::filesystem::path>& files() const { return files_; }

 private:
  std::filesystem::path resolve(const std::string& location) const;

  std::filesystem::path folder_;
  /// Where the model's file really is. Its data is there too if only the model has a link, or if both are links into
  /// a cache of downloads.
  std::filesystem::path real_folder_;
  std::set<std::filesystem::path> files_;
  /// By device and inode.
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::int64_t> bytes_read_;
};

}  // namespace warmfuse::onnx
