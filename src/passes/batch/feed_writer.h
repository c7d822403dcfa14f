#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ir/builder.h"
#include "passes/batch/feed.h"

namespace warmfuse::passes {

/// Adds the sources of a program that replaces a recorded one, and notes where a call finds each input.
class FeedWriter {
 public:
  /// `inputs` are the Input nodes of `recorded`.
  FeedWriter(const ir::Program& recorded, std::vector<ir::Id> inputs, ir::Builder& builder)
      : recorded_(recorded), inputs_(std::move(inputs)), builder_(builder) {}

  ir::Value copy_source(ir::Id source);
  /// An i64 input that holds `numbers`.
  ir::Value add_indices(std::span<const std::int64_t> numbers, const Shape& shape);
  /// An input that the parts which are added next fill, end to end.
  ir::Value add_pack(DType dtype, const Shape& shape);
  /// `source` is a recorded one, and dense if it is an Input. The numbers are those of `InputFeed::Part`.
  void add_part(ir::Id source, std::int64_t offset, std::int64_t period, std::int64_t count);

  InputFeed finish() { return std::move(feed_); }

 private:
  ir::Value add_input(InputFeed::Input::From from, std::int64_t place, DType dtype, const Shape& shape);
  std::int64_t input_number(ir::Id input) const;

  const ir::Program& recorded_;
  std::vector<ir::Id> inputs_;
  ir::Builder& builder_;
  InputFeed feed_;
};

}  // namespace warmfuse::passes
