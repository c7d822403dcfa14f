#pragma once

#include <cstdint>
#include <string_view>

// The names and numbers of the checkpoint formats; docs/checkpoints.md specifies them.
namespace warmfuse::checkpoints {

/// The versions that are written: as one file, and as a folder of shards.
inline constexpr std::uint64_t file_version = 2;
inline constexpr std::uint64_t folder_version = 3;

inline constexpr const char* reserved_prefix = "warmfuse.";
inline constexpr const char* version_key = "warmfuse.checkpoint_version";
inline constexpr const char* checksum_key = "warmfuse.checksum";
inline constexpr std::string_view scaler_prefix = "warmfuse.scaler.";

/// A number that tells one save of a folder from any other.
inline constexpr const char* save_key = "warmfuse.save";
/// In a shard: a hash for each block of its data, so that a rank can check just what it reads.
inline constexpr const char* blocks_key = "warmfuse.blocks";
inline constexpr std::int64_t block_bytes = std::int64_t{1} << 18;
inline constexpr std::int64_t block_digits = 16;

}  // namespace warmfuse::checkpoints
