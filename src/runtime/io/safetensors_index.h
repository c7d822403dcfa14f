#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/io/safetensors_header.h"

// The JSON file that lists the shards of a model, such as model.safetensors.index.json.
namespace warmfuse::safetensors {

struct Index {
  /// For each tensor, the name of its file, which is in the folder of the index or below it.
  std::map<std::string, std::string> shard_of;
  /// Numbers, such as the total size, are given as text.
  Metadata metadata;
};

/// Nothing if `text` is JSON with no weight map. Throws at the first fault.
std::optional<Index> parse_index(std::string_view text);
std::string make_index(const Index& index);

}  // namespace warmfuse::safetensors
