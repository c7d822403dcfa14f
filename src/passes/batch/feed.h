#pragma once

#include <cstdint>
#include <vector>

#include "ir/op.h"
#include "support/element.h"
#include "warmfuse/dtype.h"
#include "warmfuse/shape.h"

namespace warmfuse::passes {

/// How a call gives a batched program its inputs, from those of the recorded program and from its scalar table.
struct InputFeed {
  /// Each pack and each index starts on a multiple of so many bytes, which suits every device.
  static constexpr std::int64_t alignment = 64;

  struct Input {
    enum class From : std::uint8_t {
      Recording,  ///< It is the recorded program's input number `place`.
      Indices,    ///< It lies in `indices`, from byte `place` on.
      Packs,      ///< It lies in the memory that `parts` fill, from byte `place` on.
    };
    From from;
    std::int64_t place;
    DType dtype;
    Shape shape;
  };
  /// A **pack** has the elements of many small sources end to end. This is one of those.
  struct Part {
    ir::Op op;
    DType dtype;
    /// The recorded input's number, the slot in the scalar table, or a constant's bits.
    Bits source;
    /// It takes `count` elements from `offset` on, and starts again after `period`.
    std::int64_t offset;
    std::int64_t period;
    std::int64_t count;
    std::int64_t first_byte;
  };

  std::vector<Input> inputs;
  /// The topology: which rows each batch reads and writes.
  std::vector<std::int64_t> indices;
  std::vector<Part> parts;
  std::int64_t packed_bytes = 0;
};

}  // namespace warmfuse::passes
