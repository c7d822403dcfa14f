#include "jit/cpu/lookahead.h"

#include <algorithm>

#include "codegen/cpu/kernels.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

constexpr std::int64_t line_bytes = 64;

}  // namespace

Region Region::part(std::int64_t index, std::int64_t parts) const {
  if (rows >= 4 * parts || bytes < parts * line_bytes) {
    const std::int64_t first = index * rows / parts;
    const std::int64_t count = (index + 1) * rows / parts - first;
    return picks != nullptr ? Region{address, stride, count, bytes, picks + first}
                            : Region{address + first * stride, stride, count, bytes, nullptr};
  }
  const std::int64_t step = round_up(divide_up(bytes, parts), line_bytes);
  return {address + index * step, stride, rows, std::min(step, bytes - index * step), picks};
}

void Lookahead::add(const Region& region) {
  using codegen::cpu::ahead_bytes;
  if (region.bytes <= 0 || region.rows <= 0) return;
  const bool gapless =
      region.picks == nullptr && region.stride > 0 && region.stride < std::max(ahead_bytes, region.bytes + line_bytes);
  const std::int64_t bytes = gapless ? (region.rows - 1) * region.stride + region.bytes : region.bytes;
  const std::int64_t room = std::ssize(pieces_) - end_;
  const std::int64_t per_row = std::min(room, divide_up(bytes, ahead_bytes));
  const std::int64_t rows = gapless ? 1 : region.rows * per_row <= room ? region.rows : room / per_row;
  Address* next = pieces_.data() + end_;
  for (std::int64_t row = 0; row < rows; ++row) {
    const Address first = region.address_of_row(row);
    for (Address piece = first; piece < first + per_row * ahead_bytes; piece += ahead_bytes) *next++ = piece;
  }
  end_ += rows * per_row;
}

std::span<const Address> Lookahead::take(std::int64_t share, std::int64_t of) {
  const std::int64_t count = share >= of ? end_ - begin_ : divide_up((end_ - begin_) * share, of);
  begin_ += count;
  return {pieces_.data() + begin_ - count, static_cast<std::size_t>(count)};
}

}  // namespace warmfuse::exec::cpu
