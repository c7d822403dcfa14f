#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/io/safetensors_header.h"

// Safetensors itself would not notice a changed element.
namespace warmfuse::checkpoints {

struct Digest {
  std::uint64_t low = 0;
  std::uint64_t high = 0;
};

/// Hashes the stretches of a stream of bytes, which may come in any portions.
class Digests {
 public:
  /// `ends` are the offsets at which the stretches end, in order.
  explicit Digests(std::vector<std::int64_t> ends, std::uint64_t seed = 0);
  Digests(const Digests&) = delete;
  Digests& operator=(const Digests&) = delete;
  ~Digests();

  void add(std::span<const std::byte> bytes);
  /// Of the stretches that have ended.
  const std::vector<Digest>& done() const { return done_; }

 private:
  struct State;

  std::vector<std::int64_t> ends_;
  std::uint64_t seed_;
  std::unique_ptr<State> state_;
  std::int64_t position_ = 0;
  std::vector<Digest> done_;
};

/// That of a whole checkpoint, whatever the order in which its tensors are added.
class Checksum {
 public:
  void add(const safetensors::Entry& entry, Digest elements);
  /// In a folder, where the elements lie stands for them. The shard's blocks cover the rest.
  void add(const safetensors::Entry& entry, std::string_view shard);
  std::string text(const safetensors::Metadata& metadata) const;

 private:
  struct Summary {
    DType dtype;
    Shape shape;
    Digest elements;
  };

  std::map<std::string, Summary> tensors_;
};

/// What a shard's metadata has for one block.
std::string block_text(Digest digest);

}  // namespace warmfuse::checkpoints
