#pragma once

#include <memory>
#include <span>
#include <vector>

#include "passes/batch/feed.h"
#include "runtime/tensor/array.h"

namespace warmfuse::runtime {

/// Makes the inputs of a batched program, for each call.
class Feeder {
 public:
  Feeder(passes::InputFeed feed, Device device);

  /// From the inputs of the recorded program, and the call's scalar table.
  std::vector<Array> inputs_from(std::span<const Array> recorded, std::span<const Bits> scalars) const;
  /// The memory that it keeps.
  std::int64_t bytes() const;

 private:
  std::shared_ptr<exec::Buffer> fill_packs(std::span<const Array> recorded, std::span<const Bits> scalars) const;

  passes::InputFeed feed_;
  Device device_;
  std::shared_ptr<exec::Buffer> indices_;
};

}  // namespace warmfuse::runtime
