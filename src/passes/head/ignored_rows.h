#pragma once

#include <optional>
#include <vector>

#include "passes/head/logits.h"

// The rows of a head that a loss ignores, such as those of padding, need not be multiplied.
namespace warmfuse::passes {

/// The rows whose loss is thrown away, and the other values that their gradient is computed with.
struct IgnoredRows {
  /// The condition of `select(ignored, 0, loss)`, and the rows that it is for.
  ir::Id ignored = ir::no_id;
  RowRange rows;
  std::vector<ir::Id> operands;
  std::vector<ir::Id> divisors;
  bool has_float16 = false;
};

/// Empty unless it is sure that those rows have no effect while all values are of an ordinary size.
std::optional<IgnoredRows> find_ignored_rows(const ir::Program& program, const Head& head);

/// Gives the head's matmul zeros in the rows that have no effect. That also promises that those rows of the product,
/// and all that they lead to, do not matter.
void blank_ignored_rows(ir::Builder& builder, const Head& head, const IgnoredRows& found);
/// For an operand that has got such zeros, the column of bools that marks their rows; otherwise `no_id`.
ir::Id blanked_rows(const ir::Program& program, ir::Id id);

}  // namespace warmfuse::passes
