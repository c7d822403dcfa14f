#pragma once

#include <filesystem>
#include <vector>

#include "runtime/io/contents.h"

namespace warmfuse::checkpoints {

/// All that it takes to write a checkpoint.
struct Save {
  /// Absolute.
  std::filesystem::path path;
  safetensors::Metadata metadata;
  Team team;
  /// If it is to be a single file: the members that write one. Of those that name one path on one host, the first does.
  std::vector<int> writers;
  Contents contents;
};

/// Writes a file or a folder of shards. All of the team call it; they return once it is there, or all throw.
void write_checkpoint(const Save& save);

}  // namespace warmfuse::checkpoints
