#pragma once

#include <vector>

#include "runtime/tensor/array.h"
#include "support/function_ref.h"

// Rectangular parts of tensors, which is what ranks hold and what moves to and from a file.
namespace warmfuse::safetensors {

struct Box {
  Shape start = {};
  Shape shape = {};

  static Box all_of(const Shape& whole) { return {.start = Shape::filled(whole.size(), 0), .shape = whole}; }
  bool is_empty() const { return shape.numel() == 0; }
  /// What it shares with another, which may be empty.
  Box within(const Box& other) const;
};

/// The most of a tensor that is in passing at a time.
inline constexpr std::int64_t slab_bytes = std::int64_t{4} << 20;
/// Cuts a tensor into boxes of at most `slab_bytes`, which follow each other in row-major order.
std::vector<Box> slabs_of(DType dtype, const Shape& whole);

/// Visits the stretches of row-major elements that a box covers, in order.
void for_each_run(const Shape& whole, const Box& box, FunctionRef<void(std::int64_t first, std::int64_t count)> visit);

/// What `array`, which holds the box that starts at `origin`, has of `box`.
runtime::Array window_of(runtime::Array array, const Shape& origin, const Box& box);
/// Dense, at the start of `buffer`.
runtime::Array array_in(std::shared_ptr<exec::Buffer> buffer, DType dtype, const Shape& shape);
/// Memory that is needed once: the pool would keep a second model for good.
std::shared_ptr<exec::Buffer> passing_memory(std::int64_t bytes);

}  // namespace warmfuse::safetensors
