#include "jit/page_heap.h"

#include <sys/mman.h>

#include <algorithm>
#include <iterator>

#include "support/arithmetic.h"

namespace warmfuse::exec {
namespace {

constexpr std::int64_t page = 4096;
constexpr std::int64_t huge_page = std::int64_t{2} << 20;
// Untouched pages cost nothing, and blocks pack better in a long mapping.
constexpr std::int64_t min_mapping = 16 * huge_page;
// Blocks start 17 cache lines apart within a page. At one offset, the operands of a loop would all fall in one
// cache set, and its loads would wait for unrelated stores.
constexpr std::int64_t colour_step = std::int64_t{17} * 64;

std::byte* align_down(std::byte* address, std::int64_t unit) {
  return address - reinterpret_cast<std::uintptr_t>(address) % unit;
}

std::byte* align_up(std::byte* address, std::int64_t unit) { return align_down(address + unit - 1, unit); }

/// The pages of a block, with room for any colour.
std::int64_t length_for(std::int64_t bytes) { return round_up(bytes, page) + page; }

void unmap(std::byte* begin, std::byte* end) {
  if (begin != end) munmap(begin, end - begin);
}

/// Huge pages need an aligned address, which mmap does not promise, so this maps extra and trims it.
std::byte* map_huge_pages(std::int64_t length) {
  void* mapping = mmap(nullptr, length + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  auto* start = static_cast<std::byte*>(mapping);
  std::byte* aligned = align_up(start, huge_page);
  unmap(start, aligned);
  unmap(aligned + length, start + length + huge_page);
  madvise(aligned, length, MADV_HUGEPAGE);
  return aligned;
}

}  // namespace

std::byte* PageHeap::allocate(std::int64_t bytes) {
  std::byte* pages = take_pages(length_for(bytes));
  if (pages == nullptr) return nullptr;
  colour_ = (colour_ + colour_step) % page;
  return pages + colour_;
}

void PageHeap::deallocate(std::byte* block, std::int64_t bytes) {
  std::byte* begin = align_down(block, page);
  std::byte* end = begin + length_for(bytes);
  if (const auto after = gaps_.find(end); after != gaps_.end()) {
    end = after->second;
    gaps_.erase(after);
  }
  if (const auto next = gaps_.lower_bound(begin); next != gaps_.begin() && std::prev(next)->second == begin) {
    begin = std::prev(next)->first;
    gaps_.erase(std::prev(next));
  }

  std::byte* whole_begin = align_up(begin, huge_page);
  std::byte* whole_end = align_down(end, huge_page);
  if (whole_begin >= whole_end) {
    gaps_.emplace(begin, end);
    return;
  }
  unmap(whole_begin, whole_end);
  if (begin != whole_begin) gaps_.emplace(begin, whole_begin);
  if (whole_end != end) gaps_.emplace(whole_end, end);
}

std::byte* PageHeap::take_pages(std::int64_t length) {
  // The tightest gap, which keeps the long ones for long blocks and the untouched ones untouched.
  const auto room = [](auto gap) { return gap->second - gap->first; };
  auto best = gaps_.end();
  for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
    if (room(gap) >= length && (best == gaps_.end() || room(gap) < room(best))) best = gap;
  }
  if (best == gaps_.end()) {
    const std::int64_t mapped = std::max(round_up(length, huge_page), min_mapping);
    std::byte* mapping = map_huge_pages(mapped);
    if (mapping == nullptr) return nullptr;
    best = gaps_.emplace(mapping, mapping + mapped).first;
  }
  auto gap = gaps_.extract(best);
  std::byte* pages = gap.key();
  gap.key() += length;
  if (gap.key() != gap.mapped()) gaps_.insert(std::move(gap));
  return pages;
}

}  // namespace warmfuse::exec
