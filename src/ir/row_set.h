#pragma once

#include "ir/builder.h"

// A row set is the sparse gradient of a table, as one tensor of shape [entries, 1 + width]. Each entry is a row's
// id and then its gradient. Ids may repeat, and an entry whose id is -1 counts for nothing.
namespace warmfuse::ir {

/// A dtype that holds the table's elements and its ids exactly.
DType row_set_dtype(DType table, std::int64_t rows);
inline Shape row_set_shape(std::int64_t entries, std::int64_t width) { return {entries, 1 + width}; }
/// From i64 [entries, 1] and [entries, width].
Value row_set(Value ids, Value values, DType dtype);

struct RowEntries {
  Value ids;     ///< i64 [entries, 1].
  Value values;  ///< [entries, width].

  /// Whether each element of `values` counts.
  Value valid() const;
  /// The row of each element of `values`; 0 for those that do not count.
  Value positions() const;
};
RowEntries entries_of(Value set);
/// The same number of entries, in which each id comes once and those that do not count hold zeros.
RowEntries merge_repeats(const RowEntries& entries);
/// The dense gradient.
Value spread_rows(const RowEntries& entries, std::int64_t rows);

}  // namespace warmfuse::ir
