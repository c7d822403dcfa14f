#include "runtime/io/intake.h"

#include <algorithm>

#include "runtime/io/checksum.h"
#include "runtime/io/format.h"
#include "runtime/io/generators.h"
#include "runtime/nn/state.h"
#include "runtime/ops/common.h"
#include "support/error.h"
#include "support/text.h"
#include "warmfuse/ops.h"

namespace warmfuse::checkpoints {
namespace {

Tensor zeros_without_room(DType dtype, const Shape& shape) {
  runtime::Array array = runtime::Array::allocate(dtype, {});
  array.buffer->zero();
  array.shape = shape;
  array.strides = Shape::filled(shape.size(), 0);
  return runtime::make_tensor(std::move(array));
}

Digest read_through(const Stored& stored, std::vector<std::byte>& room) {
  Digests digests({stored.bytes()});
  for (const Box& slab : safetensors::slabs_of(stored.type->dtype, stored.shape)) {
    const auto bytes = static_cast<std::size_t>(slab.shape.numel() * size_of(stored.type->dtype));
    room.resize(std::max(room.size(), bytes));
    stored.read(slab, room.data());
    digests.add(std::span(room).first(bytes));
  }
  return digests.done().front();
}

}  // namespace

void Intake::verify(std::uint64_t version) {
  may_have_parts_ = version == 1;
  const auto expected = reader_.metadata.find(checksum_key);
  if (expected == reader_.metadata.end()) return;
  Checksum checksum;
  for (const Stored& stored : reader_.tensors) {
    if (version == folder_version) {
      checksum.add(stored, stored.file->shard);
    } else {
      checksum.add(stored, read_through(stored, block_));
    }
  }
  if (checksum.text(reader_.metadata) != expected->second) {
    fail("the contents do not match their checksum; if they were edited on purpose, remove {} from the metadata",
         checksum_key);
  }
  if (version == folder_version) save_ = number_at(reader_.metadata, save_key);
}

void Intake::check_block(const Stored& stored, std::int64_t block) {
  const safetensors::DataFile& file = *stored.file;
  if (!sound_blocks_.emplace(&file, block).second) return;
  file.explain([&] {
    const std::int64_t start = block * block_bytes;
    block_.resize(std::min(block_bytes, file.source.data_bytes() - start));
    file.source.read_data(start, block_);
    Digests digests({std::ssize(block_)}, *save_);
    digests.add(block_);
    const auto hashes = file.metadata.find(blocks_key);
    if (hashes == file.metadata.end() || std::ssize(hashes->second) < (block + 1) * block_digits ||
        hashes->second.compare(block * block_digits, block_digits, block_text(digests.done().front())) != 0) {
      fail("it is damaged: bytes {} to {} of its data, with tensor '{}', do not match their checksum", start,
           start + std::ssize(block_), excerpt(stored.name));
    }
  });
}

void Intake::check_blocks(const Stored& stored, const Box& box) {
  if (!save_) return;
  std::int64_t next = 0;
  safetensors::for_each_run(stored.shape, box, [&](std::int64_t first, std::int64_t count) {
    const std::int64_t begin = stored.begin + first * stored.type->bytes;
    const std::int64_t end = begin + count * stored.type->bytes;
    for (next = std::max(next, begin / block_bytes); next * block_bytes < end; ++next) check_block(stored, next);
  });
}

Intake::Wanted Intake::part_for(const Stored& stored, const Tensor& parameter) const {
  Wanted wanted = {.stored = &stored, .box = Box::all_of(stored.shape), .shape = stored.shape};
  const Place* const place = shards_.place_of(parameter);
  if (place != nullptr && !(may_have_parts_ && stored.shape == parameter.shape())) {
    if (stored.shape != place->whole)
      fail("\"{}\" is {}, and the ranks' shards together are {}", excerpt(stored.name), stored.shape, place->whole);
    wanted.box = place->box;
    if (wanted.shape = place->box.shape; parameter.dim() == 0) wanted.shape = {};
  }
  return wanted;
}

Tensor Intake::whole(const Stored& stored) {
  check_blocks(stored, Box::all_of(stored.shape));
  return stored.tensor(Box::all_of(stored.shape));
}

Tensor Intake::part(const Stored& stored, const Tensor& parameter) {
  const Wanted wanted = part_for(stored, parameter);
  check_blocks(stored, wanted.box);
  return wanted.read();
}

Tensor Intake::number(const Stored& stored, const Tensor& parameter) {
  Tensor saved = whole(stored);
  if (saved.dim() != 1 || saved.numel() == 0) return saved;
  // In another cut, the shards' numbers mean nothing; the greatest is that of the whole.
  const Place* const place = shards_.place_of(parameter);
  return place != nullptr && place->count == saved.numel() ? saved[place->index] : amax(saved);
}

Tensor Intake::stand_in(const Stored& stored, const Tensor& parameter, const Tensor& target) {
  const Wanted part = part_for(stored, parameter);
  const DType dtype = stored.type->dtype;
  if (part.shape != target.shape() || ops::category(dtype) != ops::category(target.dtype()))
    return zeros_without_room(dtype, part.shape);
  if (is_kept_elsewhere(parameter)) return target;
  Box box = part.box;
  const Tensor held = narrow_to_portion(target, box);
  check_blocks(stored, box);
  deferred_.push_back({.stored = &stored, .box = box, .shape = held.shape(), .target = held});
  // These dtypes have bits that are no value.
  if (stored.type->convert != nullptr && !is_floating(dtype)) deferred_.back().read();
  return target;
}

Tensor Intake::stand_in(const Stored& stored) { return zeros_without_room(stored.type->dtype, stored.shape); }

void Intake::pass_over(const Stored& stored) { check_blocks(stored, Box::all_of(stored.shape)); }

void Intake::fill() const {
  for (auto next = deferred_.begin(); next != deferred_.end();) {
    NamedTensors targets;
    Tensors sources;
    for (std::int64_t bytes = 0; next != deferred_.end() && bytes < safetensors::slab_bytes; ++next) {
      targets.emplace_back(next->stored->name, next->target);
      sources.push_back(next->read());
      bytes += next->shape.numel() * size_of(next->stored->type->dtype);
    }
    runtime::write_state(targets, sources);
  }
}

}  // namespace warmfuse::checkpoints
