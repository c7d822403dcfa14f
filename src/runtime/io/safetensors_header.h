#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/safetensors_dtypes.h"
#include "support/function_ref.h"
#include "warmfuse/checkpoint.h"

// The JSON header of a safetensors file.
namespace warmfuse::safetensors {

/// The format's own limit.
inline constexpr std::uint64_t max_header_bytes = 100'000'000;

using Metadata = std::map<std::string, std::string>;
using MetadataCheck = FunctionRef<void(const Metadata&)>;

/// One tensor. The offsets count from the end of the header.
struct Entry {
  std::string name;
  const StoredType* type;
  Shape shape;
  std::int64_t begin;
  std::int64_t end;

  /// The memory that it takes once loaded.
  std::int64_t bytes() const { return shape.numel() * size_of(type->dtype); }
};

struct Header {
  /// In the order of their data, which they cover once.
  std::vector<Entry> entries;
  Metadata metadata;
};

/// Throws at the first fault, without reading on. `check` sees the metadata as soon as that is known, so it can refuse
/// a later format before the tensors that follow are found strange.
Header parse_header(std::string_view text, std::int64_t data_bytes, MetadataCheck check);

/// Adds a tensor whose data follow the others'.
void append_entry(std::vector<Entry>& entries, std::string name, DType dtype, const Shape& shape);
/// All of a file that comes before the data, padded to a multiple of 8 bytes.
std::string make_header(const std::vector<Entry>& entries, const Metadata& metadata);

}  // namespace warmfuse::safetensors
