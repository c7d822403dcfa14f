#include "codegen/cuda/attention_form.h"

#include <algorithm>
#include <array>

#include "support/arithmetic.h"

namespace warmfuse::codegen::cuda {
namespace {

/// Sets its shared memory, unless that would be too much.
std::optional<AttentionTiling> fitted(AttentionTiling tiling, AttentionPass pass, DType dtype, int most_shared_bytes) {
  // 16 bytes more for each row put the same column of eight rows in different banks.
  const std::int64_t key_row = tiling.key_width * size_of(dtype) + 16;
  const std::int64_t value_row = tiling.value_width * size_of(dtype) + 16;
  const std::int64_t own_row = key_row + (pass == AttentionPass::Forward ? 0 : value_row);
  const std::int64_t bytes = 16 * tiling.warps * own_row + 2 * tiling.tile * (key_row + value_row);
  if (bytes > most_shared_bytes || tiling.tile < 16) return std::nullopt;
  tiling.shared_bytes = static_cast<int>(bytes);
  return tiling;
}

}  // namespace

std::optional<AttentionTiling> choose_tiling(AttentionPass pass, DType dtype, std::int64_t key_width,
                                             std::int64_t value_width, bool tensor_cores, int most_shared_bytes) {
  // A thread's sums take half a register for each column of each result.
  const std::int64_t most_columns =
      (dtype == DType::Float64 ? 64 : 128) / (pass == AttentionPass::Keys && !tensor_cores ? 2 : 1);
  const std::int64_t splits = divide_up(std::max<std::int64_t>({key_width, value_width, 1}), most_columns);
  const auto padded = [&](std::int64_t width) { return round_up(std::max<std::int64_t>(width, 1), 16 * splits); };
  if (std::max(key_width, value_width) > most_shared_bytes) return std::nullopt;
  const bool crowded = pass == AttentionPass::Keys && padded(key_width) + padded(value_width) > 128;
  const int most_tile = (tensor_cores ? 64 : 32) / (crowded || dtype == DType::Float64 ? 2 : 1);
  for (int warps = 4; warps > 0; warps /= 2) {
    for (int tile = most_tile; tile >= 16; tile /= 2) {
      const AttentionTiling tiling{.warps = warps,
                                   .tile = tile,
                                   .key_width = static_cast<int>(padded(key_width)),
                                   .value_width = static_cast<int>(padded(value_width)),
                                   .splits = static_cast<int>(splits)};
      if (const std::optional<AttentionTiling> found = fitted(tiling, pass, dtype, most_shared_bytes)) return found;
    }
  }
  return std::nullopt;
}

std::vector<AttentionTiling> other_tilings(const AttentionSpec& spec, int most_shared_bytes) {
  std::array tilings{spec.tiling, spec.tiling};
  tilings[0].warps *= 2;
  tilings[1].tile /= 2;
  std::vector<AttentionTiling> fitting;
  for (const AttentionTiling& tiling : tilings) {
    if (const auto found = fitted(tiling, spec.pass, spec.dtype, most_shared_bytes)) fitting.push_back(*found);
  }
  return fitting;
}

void hash_into(cache::Hasher& hasher, const AttentionSpec& spec) {
  spec.form.attrs().hash_into(hasher.add(spec.pass));
  hasher.add(spec.dtype).add(spec.batch_rank).add(spec.aligned);
  for (const AttentionSide& side : spec.sides) hasher.add(side.kind).add(side.dtype).add(side.bits);
  const AttentionTiling& tiling = spec.tiling;
  hasher.add(tiling.warps).add(tiling.tile).add(tiling.key_width).add(tiling.value_width).add(tiling.splits);
  hasher.add(spec.tensor_cores);
}

}  // namespace warmfuse::codegen::cuda
