// Files depend on every detail here, which docs/checkpoints.md specifies. So it shares nothing with the caches' keys.

#include "runtime/io/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "runtime/io/format.h"
#include "support/error.h"

namespace warmfuse::checkpoints {
namespace {

std::string_view frozen_name(DType dtype) {
  switch (dtype) {
    case DType::Bool: return "bool";
    case DType::UInt8: return "u8";
    case DType::Int32: return "i32";
    case DType::Int64: return "i64";
    case DType::Float16: return "f16";
    case DType::BFloat16: return "bf16";
    case DType::Float32: return "f32";
    case DType::Float64: return "f64";
  }
  internal_error("a dtype has no name in checkpoints");
}

Digest digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {.low = hash.low64, .high = hash.high64};
}

}  // namespace

struct Digests::State {
  XXH3_state_t hash;
};

Digests::Digests(std::vector<std::int64_t> ends, std::uint64_t seed)
    : ends_(std::move(ends)), seed_(seed), state_(std::make_unique<State>()) {
  XXH3_128bits_reset_withSeed(&state_->hash, seed_);
  add({});
}

Digests::~Digests() = default;

void Digests::add(std::span<const std::byte> bytes) {
  while (done_.size() < ends_.size()) {
    const std::int64_t count = std::min<std::int64_t>(std::ssize(bytes), ends_[done_.size()] - position_);
    if (count > 0) XXH3_128bits_update(&state_->hash, bytes.data(), count);
    bytes = bytes.subspan(count);
    position_ += count;
    if (position_ < ends_[done_.size()]) return;
    const XXH128_hash_t hash = XXH3_128bits_digest(&state_->hash);
    done_.push_back({.low = hash.low64, .high = hash.high64});
    XXH3_128bits_reset_withSeed(&state_->hash, seed_);
  }
}

void Checksum::add(const safetensors::Entry& entry, Digest elements) {
  tensors_[entry.name] = {.dtype = entry.type->dtype, .shape = entry.shape, .elements = elements};
}

void Checksum::add(const safetensors::Entry& entry, std::string_view shard) {
  add(entry, digest_of(fmt::format("{}:{}", shard, entry.begin)));
}

std::string Checksum::text(const safetensors::Metadata& metadata) const {
  std::vector<std::uint64_t> words;
  const auto add_digest = [&](Digest digest) { words.insert(words.end(), {digest.low, digest.high}); };
  for (const auto& [key, value] : metadata) {
    if (key == checksum_key || key == blocks_key) continue;
    add_digest(digest_of(key));
    add_digest(digest_of(value));
  }
  for (const auto& [name, tensor] : tensors_) {
    add_digest(digest_of(name));
    add_digest(digest_of(frozen_name(tensor.dtype)));
    words.push_back(tensor.shape.size());
    words.insert(words.end(), tensor.shape.begin(), tensor.shape.end());
    add_digest(tensor.elements);
  }
  const XXH128_hash_t digest = XXH3_128bits(words.data(), words.size() * sizeof(std::uint64_t));
  return fmt::format("{:016x}{:016x}", digest.high64, digest.low64);
}

std::string block_text(Digest digest) { return fmt::format("{:0{}x}", digest.low, block_digits); }

}  // namespace warmfuse::checkpoints
