#include "jit/cpu/argsort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <type_traits>
#include <vector>

namespace warmfuse::exec::cpu {
namespace {

struct SortEntry {
  std::uint64_t key;
  std::int64_t position;

  bool operator<(const SortEntry& other) const {
    return key != other.key ? key < other.key : position < other.position;
  }
};

/// A number with the order of `x`. Both zeros get the same, and so do all NaNs.
template <class T>
std::uint64_t sort_key(T x) {
  using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  constexpr Word sign = Word{1} << (std::numeric_limits<Word>::digits - 1);
  const auto bits = std::bit_cast<Word>(x);
  if constexpr (std::is_integral_v<T>) {
    return bits ^ sign;
  } else {
    if (std::isnan(x)) return std::numeric_limits<Word>::max();
    if (x == 0) return sign;  // So is a subnormal number, if those are flushed.
    return x < 0 ? Word{~bits} : bits | sign;
  }
}

/// Sorts by each byte of the keys in turn, from the lowest. Counted from the least key, those of indices and other
/// small integers have only one or two bytes.
void radix_sort(std::vector<SortEntry>& entries) {
  const std::uint64_t least = std::ranges::min(entries, {}, &SortEntry::key).key;
  std::uint64_t used_bits = 0;
  for (SortEntry& entry : entries) used_bits |= entry.key -= least;
  std::vector<SortEntry> sorted(entries.size());
  for (int shift = 0; shift < 64; shift += 8) {
    const auto digit = [shift](std::uint64_t key) { return static_cast<std::uint8_t>(key >> shift); };
    if (digit(used_bits) == 0) continue;
    std::array<std::size_t, 256> starts{};
    for (const SortEntry& entry : entries) ++starts[digit(entry.key)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::size_t{0});
    for (const SortEntry& entry : entries) sorted[starts[digit(entry.key)]++] = entry;
    entries.swap(sorted);
  }
}

}  // namespace

template <class T>
void argsort(const T* from, std::int64_t* to, std::int64_t length, std::int64_t stride, bool descending,
             std::int64_t count) {
  if (count == 0) return;
  const auto entry_at = [&](std::int64_t i) {
    const std::uint64_t key = sort_key(from[i * stride]);
    return SortEntry{.key = descending ? ~key : key, .position = i};
  };
  // A heap of the best so far turns most elements away with one comparison, but is the slower way to sort many.
  constexpr std::int64_t longest_compared = 64;
  const bool keeps_few = count <= length / (length <= longest_compared ? 8 : 32);
  std::vector<SortEntry> entries(static_cast<std::size_t>(keeps_few ? count : length));
  for (std::int64_t i = 0; i < std::ssize(entries); ++i) entries[i] = entry_at(i);
  if (keeps_few) {
    std::make_heap(entries.begin(), entries.end());
    for (std::int64_t i = count; i < length; ++i) {
      const SortEntry entry = entry_at(i);
      if (entry.key >= entries.front().key) continue;
      std::pop_heap(entries.begin(), entries.end());
      entries.back() = entry;
      std::push_heap(entries.begin(), entries.end());
    }
    std::sort_heap(entries.begin(), entries.end());
  } else if (length <= longest_compared) {
    std::sort(entries.begin(), entries.end());
  } else {
    radix_sort(entries);
  }
  for (std::int64_t i = 0; i < count; ++i) to[i * stride] = entries[i].position;
}

template void argsort(const float*, std::int64_t*, std::int64_t, std::int64_t, bool, std::int64_t);
template void argsort(const double*, std::int64_t*, std::int64_t, std::int64_t, bool, std::int64_t);
template void argsort(const std::int32_t*, std::int64_t*, std::int64_t, std::int64_t, bool, std::int64_t);
template void argsort(const std::int64_t*, std::int64_t*, std::int64_t, std::int64_t, bool, std::int64_t);

}  // namespace warmfuse::exec::cpu
