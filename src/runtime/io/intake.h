#pragma once

#include <set>
#include <utility>
#include <vector>

#include "runtime/io/safetensors_reader.h"
#include "runtime/io/whole.h"

namespace warmfuse::checkpoints {

using safetensors::Stored;

/// What this rank takes from a file. All is checked before anything is overwritten, and yet the large tensors are never
/// in memory twice: until `fill`, a state dict has **stand-ins** for them, which take no room.
class Intake {
 public:
  /// Both must outlive it.
  Intake(const safetensors::Reader& reader, const Shards& shards) : reader_(reader), shards_(shards) {}

  /// Throws unless the checkpoint matches its checksum. That reads all of a single file. Of a folder, the calls below
  /// check the blocks that they need.
  void verify(std::uint64_t version);

  Tensor whole(const Stored& stored);
  /// This rank's part of a tensor that is cut as `parameter` is.
  Tensor part(const Stored& stored, const Tensor& parameter);
  /// The same for a `Part::per_shard` number.
  Tensor number(const Stored& stored, const Tensor& parameter);
  /// For the part that `fill` is to write to `target`. If that fits, the stand-in is the target itself, which loading
  /// leaves alone. Otherwise it has the dtype and shape by which a check refuses it.
  Tensor stand_in(const Stored& stored, const Tensor& parameter, const Tensor& target);
  /// For a tensor that has no target.
  static Tensor stand_in(const Stored& stored);
  /// Checks what is for other ranks, if those cannot tell this one of damage.
  void pass_over(const Stored& stored);

  /// Reads the parts into their targets, a few at a time.
  void fill() const;

 private:
  struct Wanted {
    const Stored* stored;
    Box box;
    Shape shape;  ///< Unlike the box's, it is 0-d for a shard that is a single number.
    Tensor target = {};

    Tensor read() const { return stored->tensor(box).reshape(shape); }
  };

  Wanted part_for(const Stored& stored, const Tensor& parameter) const;
  void check_blocks(const Stored& stored, const Box& box);
  void check_block(const Stored& stored, std::int64_t block);

  const safetensors::Reader& reader_;
  const Shards& shards_;
  /// Format 1 has the parts of the rank that wrote it.
  bool may_have_parts_ = false;
  /// Set if blocks are to be checked.
  std::optional<std::uint64_t> save_;
  std::set<std::pair<const safetensors::DataFile*, std::int64_t>> sound_blocks_;
  std::vector<std::byte> block_;
  std::vector<Wanted> deferred_;
};

}  // namespace warmfuse::checkpoints
