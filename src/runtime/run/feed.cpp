#include "runtime/run/feed.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "ir/layout.h"
#include "ir/random.h"

namespace warmfuse::runtime {
namespace {

using ir::Op;
using Part = passes::InputFeed::Part;
using From = passes::InputFeed::Input::From;

static_assert(std::endian::native == std::endian::little, "an element is taken from the low bytes of its bits");

template <class T>
void write_elements(std::byte* to, const Part& part, const auto& element_at) {
  for (std::int64_t i = 0; i < part.period; ++i) {
    const T element = element_at(part.offset + i);
    std::memcpy(to + i * sizeof(T), &element, sizeof(T));
  }
}

/// Writes a part whose source is on the CPU, or has no memory.
void write_part(std::byte* to, const Part& part, std::span<const Array> recorded, std::span<const Bits> scalars) {
  const std::int64_t element = size_of(part.dtype);
  std::int64_t written = part.period;
  if (part.op == Op::Input) {
    std::memcpy(to, recorded[part.source].data() + part.offset * element, part.period * element);
  } else if (part.op == Op::Iota) {
    write_elements<std::int64_t>(to, part, std::identity());
  } else if (part.op == Op::Random) {
    write_elements<float>(to, part,
                          [key = scalars[part.source]](std::int64_t at) { return ir::random_uniform(key, at); });
  } else {
    std::memcpy(to, part.op == Op::Scalar ? &scalars[part.source] : &part.source, element);
    written = 1;
  }
  for (; written < part.count; written *= 2)
    std::memcpy(to + written * element, to, std::min(written, part.count - written) * element);
}

std::shared_ptr<exec::Buffer> moved_to(Device device, std::shared_ptr<exec::Buffer> on_host) {
  if (device.is_cpu()) return on_host;
  auto moved = std::make_shared<exec::Buffer>(on_host->size(), device);
  moved->copy_from(*on_host, 0, 0, on_host->size());
  return moved;
}

}  // namespace

Feeder::Feeder(passes::InputFeed feed, Device device) : feed_(std::move(feed)), device_(device) {
  const std::vector<std::int64_t> indices = std::exchange(feed_.indices, {});
  if (indices.empty()) return;
  const std::span<const std::byte> bytes = std::as_bytes(std::span(indices));
  auto on_host = std::make_shared<exec::Buffer>(std::ssize(bytes));
  std::ranges::copy(bytes, on_host->data());
  indices_ = moved_to(device, std::move(on_host));
}

std::int64_t Feeder::bytes() const {
  return std::span(feed_.inputs).size_bytes() + std::span(feed_.parts).size_bytes() + (indices_ ? indices_->size() : 0);
}

std::shared_ptr<exec::Buffer> Feeder::fill_packs(std::span<const Array> recorded, std::span<const Bits> scalars) const {
  auto packs = std::make_shared<exec::Buffer>(feed_.packed_bytes);
  std::vector<const Part*> on_gpus;
  for (const Part& part : feed_.parts) {
    if (part.op == Op::Input && !recorded[part.source].device.is_cpu()) {
      on_gpus.push_back(&part);
    } else {
      write_part(packs->data() + part.first_byte, part, recorded, scalars);
    }
  }
  packs = moved_to(device_, std::move(packs));
  for (const Part* part : on_gpus) {
    const Array& source = recorded[part->source];
    const std::int64_t element = size_of(part->dtype);
    for (std::int64_t done = 0; done < part->count; done += part->period) {
      packs->copy_from(*source.buffer, source.byte_offset + part->offset * element, part->first_byte + done * element,
                       part->period * element);
    }
    source.check_computed();
  }
  return packs;
}

std::vector<Array> Feeder::inputs_from(std::span<const Array> recorded, std::span<const Bits> scalars) const {
  const std::shared_ptr<exec::Buffer> packs = feed_.parts.empty() ? nullptr : fill_packs(recorded, scalars);
  std::vector<Array> inputs;
  inputs.reserve(feed_.inputs.size());
  for (const auto& [from, place, dtype, shape] : feed_.inputs) {
    if (from == From::Recording) {
      inputs.push_back(recorded[place]);
      continue;
    }
    inputs.push_back({.dtype = dtype,
                      .device = device_,
                      .shape = shape,
                      .strides = ir::dense_strides(shape),
                      .buffer = from == From::Indices ? indices_ : packs,
                      .byte_offset = place});
  }
  return inputs;
}

}  // namespace warmfuse::runtime
