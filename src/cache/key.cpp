#include "cache/key.h"

#include <fmt/format.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace warmfuse::cache {

Key hash_bytes(std::string_view bytes) {
  const XXH128_hash_t digest = XXH3_128bits(bytes.data(), bytes.size());
  return {.low = digest.low64, .high = digest.high64};
}

std::string to_string(const Key& key) { return fmt::format("{:016x}{:016x}", key.high, key.low); }

Key Hasher::finish() const {
  return hash_bytes({reinterpret_cast<const char*>(words_.data()), size_ * sizeof(std::uint64_t)});
}

}  // namespace warmfuse::cache
