#pragma once

#include <cstdint>

namespace warmfuse::exec::cpu {

/// Writes the first `count` positions of a line's stable order, in which NaN is the largest. In `from` and `to` alike,
/// the line's elements are `stride` apart. `T` is a wide type.
template <class T>
void argsort(const T* from, std::int64_t* to, std::int64_t length, std::int64_t stride, bool descending,
             std::int64_t count);

}  // namespace warmfuse::exec::cpu
