#include "codegen/cpu/kernels.h"

#include "support/error.h"

namespace warmfuse::codegen::cpu {

cache::Key key_of(const Kernel& kernel, const cache::Key& toolchain) {
  cache::Hasher hasher;
  hasher.add(toolchain).add(kernel.index());
  if (const auto* loop = std::get_if<LoopKernel>(&kernel)) hash_into(hasher, *loop);
  if (const auto* tile = std::get_if<TileKernel>(&kernel))
    hasher.add(tile->dtype).add(tile->rows).add(tile->width).add(tile->parts).add(tile->products);
  if (const auto* pack = std::get_if<PackKernel>(&kernel))
    hasher.add(pack->dtype).add(pack->width).add(pack->transposed).add(pack->paired).add(pack->parts).add(pack->left);
  if (const auto* taps = std::get_if<TapKernel>(&kernel))
    hasher.add(taps->dtype).add(taps->form).add(taps->taps).add(taps->group);
  return hasher.finish();
}

std::string to_string(const Kernel& kernel) {
  if (const auto* tile = std::get_if<TileKernel>(&kernel)) {
    if (tile->parts > 0) return fmt::format("AMX matmul tile of {} products", tile->products);
    return fmt::format("{} matmul tile of {} by {}", tile->dtype, tile->rows, tile->width);
  }
  if (const auto* pack = std::get_if<PackKernel>(&kernel)) {
    if (pack->parts > 0) {
      return fmt::format("{} AMX pack of {}{} in {} parts", pack->dtype, pack->left ? "A" : "B",
                         pack->transposed ? " along the depth" : "", pack->parts);
    }
    return fmt::format("{} {} of width {}{}", pack->dtype, pack->transposed ? "transposing pack" : "pack", pack->width,
                       pack->paired ? ", in pairs" : "");
  }
  if (const auto* taps = std::get_if<TapKernel>(&kernel)) {
    return fmt::format("{} {} of {} taps in groups of {}", taps->dtype,
                       taps->form == TapKernel::Form::AddsToWeights ? "sums" : "product", taps->taps, taps->group);
  }
  return "loop\n" + codegen::to_string(std::get<LoopKernel>(kernel));
}

}  // namespace warmfuse::codegen::cpu
