#include "jit/cpu/zero_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "jit/cpu/thread_pool.h"
#include "jit/memory.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace warmfuse::exec::cpu {
namespace {

// Copying the live rows together costs some hundredths of their product, so one row in this many must be zeros.
constexpr std::int64_t rows_per_zero_row = 8;
// If none of a few rows is zeros, the rest are not looked at. Each may have to come from another core's cache, which
// takes as long as some thousands of multiply-adds.
constexpr std::int64_t fewest_probes = 8;
constexpr std::int64_t most_probes = 24;
constexpr std::int64_t multiply_adds_per_probe = 1 << 19;
// The loops around a matmul cost about as much on this many zero rows as everything does on one live row.
constexpr std::int64_t zero_rows_per_live_row = 6;
constexpr std::int64_t scanned_bytes_per_task = 128 << 10;

constinit thread_local std::int64_t flops_skipped_here = 0;

/// The bits of the elements that fill a word.
struct FloatFields {
  std::uint64_t signs;
  std::uint64_t exponents;
};

FloatFields fields_of(DType dtype) {
  if (dtype == DType::Float32) return {0x8000'0000'8000'0000, 0x7f80'0000'7f80'0000};
  if (dtype == DType::Float64) return {0x8000'0000'0000'0000, 0x7ff0'0000'0000'0000};
  if (dtype == DType::BFloat16) return {0x8000'8000'8000'8000, 0x7f80'7f80'7f80'7f80};
  if (dtype == DType::Float16) return {0x8000'8000'8000'8000, 0x7c00'7c00'7c00'7c00};
  internal_error("{} is not a floating dtype", dtype);
}

/// Whether `change` leaves none of the bits `mask` set in any word of a row. The last word is filled with zeros.
template <class Change>
bool no_word_has(const RowsOf& of, std::int64_t row, std::uint64_t mask, Change change) {
  using Words [[gnu::vector_size(16)]] = std::uint64_t;
  constexpr std::int64_t word_bytes = sizeof(std::uint64_t);
  constexpr std::int64_t scan_step = 64;
  // The processor's own prefetching starts anew on each page. Most often the next rows are read next.
  constexpr std::int64_t ahead = 2048;
  const Address start = of.matrix.from(row, 0).address;
  const std::int64_t bytes = of.columns * size_of(of.dtype);
  const auto read = [&](auto words, std::int64_t at, std::int64_t size) {
    std::memcpy(&words, pointer_to<void>(start + at), static_cast<std::size_t>(size));
    return change(words);
  };
  std::int64_t at = 0;
  for (; at + scan_step <= bytes; at += scan_step) {
    const auto quarter = [&](std::int64_t i) { return read(Words(), at + i * scan_step / 4, sizeof(Words)); };
    const Words all = (quarter(0) | quarter(1)) | (quarter(2) | quarter(3));
    if (((all[0] | all[1]) & mask) != 0) return false;
    __builtin_prefetch(pointer_to<void>(start + at + ahead));
  }
  std::uint64_t rest = 0;
  for (; at < bytes; at += word_bytes) rest |= read(std::uint64_t{0}, at, std::min(word_bytes, bytes - at));
  return (rest & mask) == 0;
}

/// Each element of `of` is multiplied `uses` times.
bool shows_a_zero_row(const RowsOf& of, std::int64_t uses) {
  const std::int64_t count =
      std::clamp(of.rows * of.columns * uses / multiply_adds_per_probe, fewest_probes, most_probes);
  std::array<std::int64_t, most_probes> rows = {};
  for (std::int64_t i = 0; i < count; ++i) {
    // Steps of the golden ratio do not fall in with the length of a sequence.
    const auto share = static_cast<std::uint32_t>((i + 1) * 0x9e37'79b9);
    rows[i] = static_cast<std::int64_t>(share * 0x1p-32 * static_cast<double>(of.rows));
    __builtin_prefetch(pointer_to<void>(of.matrix.from(rows[i], 0).address));
  }
  return std::any_of(rows.begin(), rows.begin() + count, [&](std::int64_t row) { return of.is_zero(row); });
}

std::optional<RowList> rows_to_keep(std::int64_t rows, std::int64_t row_bytes, FunctionRef<bool(std::int64_t)> skips) {
  std::vector<std::uint8_t> skipped(static_cast<std::size_t>(rows));
  const std::int64_t step = divide_up(scanned_bytes_per_task, row_bytes);
  parallel_for(divide_up(rows, step), [&](std::int64_t task) {
    for (std::int64_t row = task * step; row < std::min(rows, (task + 1) * step); ++row)
      skipped[row] = skips(row) ? 1 : 0;
  });
  const std::int64_t count = std::ranges::count(skipped, 1);
  if (count * rows_per_zero_row < rows) return std::nullopt;
  RowList kept;
  kept.reserve(static_cast<std::size_t>(rows - count));
  for (std::int64_t row = 0; row < rows; ++row) {
    if (skipped[row] == 0) kept.push_back(row);
  }
  return kept;
}

/// Hears of the product of the rows that were multiplied, and tells a listener of the whole product's bands.
class RowSpreader final : public Gemm::Listener {
 public:
  RowSpreader(const Gemm& gemm, const Gemm::Job& whole, std::span<const std::int64_t> multiplied, std::int64_t zero_row,
              const Gemm::Listener& listener, bool is_c_far)
      : whole_(whole),
        multiplied_(multiplied),
        zero_row_(zero_row),
        listener_(listener),
        band_rows_(gemm.engine().band_rows),
        element_bytes_(size_of(gemm.engine().sums)),
        is_c_far_(is_c_far) {}

  void packed(int /*operand*/, const Block& /*part*/) const override {}

  void announce(const Block& band, Regions& regions) const override {
    const std::int64_t first = known_before(band.row);
    const Block rows{first, known_before(band.row + band.rows) - first, band.column, band.columns};
    if (is_c_far_ && whole_.c.address != 0)
      regions.add(whole_.c.from(rows.row, rows.column).region(rows.rows, rows.columns, element_bytes_));
    listener_.announce(rows, regions);
  }

  void finished(const Block& band, const Matrix& product) const override {
    // The zero row's product, and then a band that is being filled. Both last from one call to the next.
    thread_local Scratch scratch;
    const std::int64_t row_bytes = band.columns * element_bytes_;
    const std::int64_t stride = padded_stride(row_bytes);
    const Matrix zero{address_of(scratch.reserve((1 + band_rows_) * stride)), stride, element_bytes_};
    std::int64_t next = band.row;
    for (std::int64_t row = known_before(band.row), end = known_before(band.row + band.rows); row < end; ++row) {
      const std::int64_t place = (row - whole_.block.row) % band_rows_;
      const Matrix to = whole_.c.address != 0 ? whole_.c.from(row - place, band.column) : zero.from(1, 0);
      const bool was_multiplied = next < std::ssize(multiplied_) && multiplied_[next] == row;
      const Matrix from = was_multiplied ? product.from(next++ - band.row, 0) : zero;
      if (row == zero_row_) copy_rows(from, zero, 1, row_bytes);
      copy_rows(from, to.from(place, 0), 1, row_bytes);
      if (place + 1 == band_rows_ || row + 1 == whole_.block.row + whole_.block.rows)
        listener_.finished({row - place, place + 1, band.column, band.columns}, to);
    }
  }

 private:
  /// The row of the whole product up to which all are known, once `count` have been multiplied.
  std::int64_t known_before(std::int64_t count) const {
    return count < std::ssize(multiplied_) ? multiplied_[count] : whole_.block.row + whole_.block.rows;
  }

  const Gemm::Job& whole_;
  std::span<const std::int64_t> multiplied_;
  std::int64_t zero_row_;
  const Gemm::Listener& listener_;
  std::int64_t band_rows_;
  std::int64_t element_bytes_;
  bool is_c_far_;
};

}  // namespace

bool RowsOf::is_zero(std::int64_t row) const {
  return no_word_has(*this, row, ~fields_of(dtype).signs, [](auto words) { return words; });
}

bool RowsOf::is_finite(std::int64_t row) const {
  const FloatFields fields = fields_of(dtype);
  // One more carries into the sign only from an exponent of all ones.
  const std::uint64_t one = fields.exponents & ~(fields.exponents << 1);
  return no_word_has(*this, row, fields.signs, [&](auto words) { return (words & fields.exponents) + one; });
}

bool is_worth_a_look(std::int64_t rows, std::int64_t columns, std::int64_t depth) {
  return std::min({rows, columns, depth}) >= 16 &&
         rows * columns >= divide_up(fewest_probes * multiply_adds_per_probe, depth);
}

std::optional<RowList> live_rows(const RowsOf& a, std::int64_t columns) {
  if (!shows_a_zero_row(a, columns)) return std::nullopt;
  return rows_to_keep(a.rows, a.columns * size_of(a.dtype), [&](std::int64_t row) { return a.is_zero(row); });
}

std::optional<RowList> live_steps(const RowsOf& a, const RowsOf& b) {
  if (!shows_a_zero_row(a, b.columns) && !shows_a_zero_row(b, a.columns)) return std::nullopt;
  std::optional<RowList> steps = rows_to_keep(
      a.rows, (a.columns + b.columns) * size_of(a.dtype),
      [&](std::int64_t step) { return a.is_zero(step) ? b.is_finite(step) : b.is_zero(step) && a.is_finite(step); });
  if (steps && steps->empty()) steps->push_back(0);
  return steps;
}

std::int64_t weighed_rows(std::int64_t rows, std::int64_t live) {
  return live + divide_up(rows - live, zero_rows_per_live_row);
}

RowList cut_evenly(std::int64_t rows, std::span<const std::int64_t> live, std::int64_t pieces, std::int64_t multiple) {
  const auto work_before = [&](std::int64_t row) {
    return weighed_rows(std::min(row, rows), std::ranges::lower_bound(live, row) - live.begin());
  };
  const std::int64_t total = work_before(rows);
  RowList cuts = {0};
  for (std::int64_t piece = 1, row = 0; piece < pieces; ++piece) {
    // It goes on while the next place is no further from the aim.
    while (row + multiple < rows && (work_before(row) + work_before(row + multiple)) * pieces <= 2 * piece * total)
      row += multiple;
    cuts.push_back(row);
  }
  cuts.push_back(rows);
  return cuts;
}

void multiply_live_rows(const Gemm& gemm, const Gemm::Job& job, std::span<const std::int64_t> live,
                        const Gemm::Listener& listener, Gemm::Far far, const Regions* later) {
  const Block& block = job.block;
  RowList rows(std::ranges::lower_bound(live, block.row), std::ranges::lower_bound(live, block.row + block.rows));
  if (std::ssize(rows) + 1 >= block.rows) return gemm.multiply(job, listener, far, later);
  // The first zero row, since its product is needed from there on.
  std::int64_t leading = 0;
  while (leading < std::ssize(rows) && rows[leading] == block.row + leading) ++leading;
  rows.insert(rows.begin() + leading, block.row + leading);

  Gemm::Job fewer = job;
  fewer.rows = rows;
  fewer.block = {0, std::ssize(rows), block.column, block.columns};
  fewer.c = {};
  gemm.multiply(fewer, RowSpreader(gemm, job, rows, block.row + leading, listener, far.c), far, later);
}

std::int64_t skipped_flops() { return flops_skipped_here; }

void note_skipped(std::int64_t flops) { flops_skipped_here += flops; }

}  // namespace warmfuse::exec::cpu
