// Files depend on every detail here, which docs/checkpoints.md specifies. So it shares nothing with the caches' keys.

#include "runtime/io/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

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

}  // namespace

std::string checksum_of(const TensorFile& file) {
  std::vector<std::uint64_t> words;
  const auto add = [&](std::string_view bytes) {
    const XXH128_hash_t digest = XXH3_128bits(bytes.data(), bytes.size());
    words.insert(words.end(), {digest.low64, digest.high64});
  };
  for (const auto& [key, value] : file.metadata) {
    if (key == checksum_key) continue;
    add(key);
    add(value);
  }
  std::string bytes;
  for (const auto& [name, tensor] : std::map<std::string, Tensor>(file.tensors.begin(), file.tensors.end())) {
    bytes.resize(tensor.numel() * size_of(tensor.dtype()));
    tensor.read(tensor.dtype(), std::as_writable_bytes(std::span(bytes)));
    add(name);
    add(frozen_name(tensor.dtype()));
    words.push_back(tensor.dim());
    words.insert(words.end(), tensor.shape().begin(), tensor.shape().end());
    add(bytes);
  }
  const XXH128_hash_t digest = XXH3_128bits(words.data(), words.size() * sizeof(std::uint64_t));
  return fmt::format("{:016x}{:016x}", digest.high64, digest.low64);
}

}  // namespace warmfuse::checkpoints
