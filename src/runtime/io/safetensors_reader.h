#pragma once

#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/box.h"
#include "runtime/io/safetensors_index.h"
#include "support/file.h"

// Reads a safetensors file, or the shards that an index lists, as far as it is asked to.
namespace warmfuse::safetensors {

/// The index by which a folder of shards is opened.
inline constexpr std::string_view folder_index = "checkpoint.safetensors.index.json";

/// An open file, which has yet to show that it is of the format.
class Source {
 public:
  explicit Source(const std::filesystem::path& path);

  /// Whether `path` now names another file.
  bool is_replaced_at(const std::filesystem::path& path) const;
  std::optional<Index> as_index() const;
  Header header(MetadataCheck check) const;
  /// The data follow the header.
  std::int64_t data_bytes() const { return size_ - data_start(); }
  void read_data(std::int64_t offset, std::span<std::byte> bytes) const;

 private:
  std::int64_t data_start() const;
  std::string start() const;
  std::string text_at(std::int64_t offset, std::int64_t length) const;

  File file_;
  std::int64_t size_ = 0;
  std::uint64_t header_bytes_ = 0;
};

/// A file that has tensors.
struct DataFile {
  explicit DataFile(const std::filesystem::path& path) : source(path) {}
  /// Runs `action`, and has its errors name the shard.
  void explain(FunctionRef<void()> action) const;

  Source source;
  /// As the index has it. Empty if there is no index.
  std::string shard;
  Metadata metadata;
};

/// A tensor in an open file.
struct Stored : Entry {
  const DataFile* file;

  /// Writes the box's elements densely, in the dtype that they load as.
  void read(const Box& box, std::byte* to) const;
  /// On the default device.
  Tensor tensor(const Box& box) const;
};

/// Has read all headers, and no element. It keeps the files open, so a later save to the path does not disturb it.
class Reader {
 public:
  /// `check` may refuse each file by its metadata.
  Reader(std::filesystem::path path, MetadataCheck check);

  /// In the order of their data.
  std::vector<Stored> tensors;
  Metadata metadata;

 private:
  void open(const std::filesystem::path& path, MetadataCheck check);
  void open_shards(const std::filesystem::path& folder, const Index& index, MetadataCheck check);

  std::deque<DataFile> files_;
};

}  // namespace warmfuse::safetensors
