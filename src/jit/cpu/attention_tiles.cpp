#include "jit/cpu/attention_tiles.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>

#include "codegen/lower_attention.h"
#include "ir/attention.h"
#include "jit/cpu/thread_pool.h"
#include "support/arithmetic.h"
#include "support/element.h"

namespace warmfuse::exec::cpu {
namespace {

// A range ends at a whole vector.
constexpr std::int64_t key_multiple = 16;

/// Magnitudes are ordered as their bits are, with NaN last. Adding `gap` carries those from `limit` up into the sign.
template <class Word>
bool magnitudes_below(const Matrix& matrix, std::int64_t rows, std::int64_t columns, Bits limit) {
  constexpr Word magnitude = std::numeric_limits<Word>::max() >> 1;
  const auto gap = static_cast<Word>(magnitude - limit + 1);
  using Words [[gnu::vector_size(16)]] = Word;
  constexpr auto bytes = static_cast<std::int64_t>(sizeof(Words));
  const std::int64_t row_bytes = columns * static_cast<std::int64_t>(sizeof(Word));
  Words carried = {};
  const auto take = [&](Address address, std::int64_t count) {
    Words words = {};
    std::memcpy(&words, pointer_to<void>(address), static_cast<std::size_t>(count));
    carried |= (words & magnitude) + gap;
  };
  for (std::int64_t row = 0; row < rows; ++row) {
    const Address start = matrix.from(row, 0).address;
    std::int64_t done = 0;
    for (; done + bytes <= row_bytes; done += bytes) take(start + done, bytes);
    for (; done < row_bytes; done += sizeof(Word)) take(start + done, sizeof(Word));
  }
  Word all = 0;
  for (std::size_t lane = 0; lane < sizeof(Words) / sizeof(Word); ++lane) all |= carried[lane];
  return all <= magnitude;
}

}  // namespace

TileLoop::TileLoop(const Context& context, const codegen::Loop& loop)
    : BoundLoop(context, loop), future_(static_cast<std::size_t>(2 * tile_keys + 2 * tile_queries)) {
  std::iota(future_.begin(), future_.end(), static_cast<std::int32_t>(-tile_keys - tile_queries));
}

void TileLoop::locate_tile(Frame frame, std::int64_t batch, std::int64_t query, std::int64_t key, const Matrix& scores,
                           Args& args) const {
  locate(frame, batch * dims()[-2] + query, key, args);
  aim(args[codegen::TileOperand::scores], scores);
  // One row of "key minus query" serves all, each row starting one entry earlier.
  const std::int64_t lead = std::clamp(key - query, -tile_keys, tile_queries);
  aim(args[codegen::TileOperand::future], {address_of(future_.data() + tile_keys + tile_queries + lead), -4});
}

Sight::Sight(const Context& context, ir::Id region, const Shape& scores, std::int64_t panel_width)
    : dtype_(context.program[region].dtype),
      is_causal_(ir::AttentionForm::of(context.program[region]).is_causal()),
      queries_(scores[-2]),
      keys_(scores.back()),
      query_tiles_(divide_up(queries_, tile_queries)),
      key_tiles_(divide_up(keys_, tile_keys)),
      panel_width_(panel_width) {
  if (keys_ <= key_multiple) return;
  const codegen::Loop loop = codegen::lower_attention_sight(context.program, context.schedule.placement, region);
  const auto varies_along = [&](int axis) {
    return std::ranges::any_of(loop.bindings, [&](const auto& binding) { return binding.layout.strides[axis] != 0; });
  };

  for (int axis = scores.size() - 3; axis >= 0 && !varies_along(axis); --axis) heads_per_mask_ *= scores[axis];
  masks_ = scores.product(0, scores.size() - 2) / heads_per_mask_;
  if (masks_ > 1 || varies_along(-1) || varies_along(-2)) loop_.emplace(context, loop);
}

Sight::Survey Sight::survey(Frame frame) const {
  if (!loop_) return {};
  Survey ranges(static_cast<std::size_t>(masks_ * query_tiles_ * key_tiles_));
  parallel_for(masks_ * query_tiles_, [&](std::int64_t row) {
    const std::int64_t batch = row / query_tiles_ * heads_per_mask_;
    const std::int64_t query = row % query_tiles_ * tile_queries;
    KeyRange* const found = ranges.data() + row * key_tiles_;
    dtype_ == DType::Float64 ? survey_row<double>(frame, batch, query, found)
                             : survey_row<float>(frame, batch, query, found);
  });
  return ranges;
}

template <class T>
void Sight::survey_row(Frame frame, std::int64_t batch, std::int64_t query, KeyRange* ranges) const {
  std::array<T, tile_keys> columns;
  std::iota(columns.begin(), columns.end(), T{0});
  std::array<T, tile_queries> floors;
  std::array<T, tile_queries> firsts;
  std::array<T, tile_queries> lasts;
  floors.fill(-std::numeric_limits<T>::infinity());
  for (std::int64_t key = 0; key < keys_; key += tile_keys) {
    const KeyRange all = whole(key);
    BoundLoop::Args args;
    loop_->locate_tile(frame, batch, query, key, {address_of(columns.data()), 0}, args);
    aim(args[codegen::TileOperand::maximum], {address_of(floors.data()), sizeof(T)});
    aim(args[codegen::TileOperand::first], {address_of(firsts.data()), sizeof(T)});
    aim(args[codegen::TileOperand::last], {address_of(lasts.data()), sizeof(T)});
    const auto seen_by = [&](std::int64_t rows) {
      loop_->run(args, rows, all.size());
      const T last = *std::max_element(lasts.begin(), lasts.begin() + rows);
      if (last < 0) return KeyRange{key, key};
      const auto first = static_cast<std::int64_t>(*std::min_element(firsts.begin(), firsts.begin() + rows));
      return KeyRange{key + first / panel_width_ * panel_width_,
                      std::min(all.end, key + round_up(static_cast<std::int64_t>(last) + 1, key_multiple))};
    };
    // One row is enough to tell that a bias hides nothing.
    *ranges++ = seen_by(1).size() == all.size() ? all : seen_by(std::min(tile_queries, queries_ - query));
  }
}

KeyRange Sight::whole(std::int64_t key) const { return {key, std::min(keys_, key + tile_keys)}; }

KeyRange Sight::seen(const Survey& survey, std::int64_t batch, std::int64_t query, std::int64_t key) const {
  if (loop_)
    return survey[(batch / heads_per_mask_ * query_tiles_ + query / tile_queries) * key_tiles_ + key / tile_keys];
  if (!is_causal_) return whole(key);
  return {key, std::clamp(round_up(std::min(queries_, query + tile_queries), key_multiple), key, whole(key).end)};
}

bool Sight::hides_any(const Survey& survey, std::int64_t batch) const {
  if (!loop_ && !is_causal_) return false;
  for (std::int64_t query = 0; query < queries_; query += tile_queries) {
    for (std::int64_t key = 0; key < keys_; key += tile_keys) {
      if (seen(survey, batch, query, key).size() < whole(key).size()) return true;
    }
  }
  return false;
}

bool all_below(const Matrix& matrix, std::int64_t rows, std::int64_t columns, DType dtype, double limit) {
  const Bits bits = encode(limit, dtype);
  switch (size_of(dtype)) {
    case 2: return magnitudes_below<std::uint16_t>(matrix, rows, columns, bits);
    case 4: return magnitudes_below<std::uint32_t>(matrix, rows, columns, bits);
    default: return magnitudes_below<std::uint64_t>(matrix, rows, columns, bits);
  }
}

}  // namespace warmfuse::exec::cpu
