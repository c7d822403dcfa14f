#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "binding.h"
#include "spelling.h"
#include "warmfuse/ops/convolution.h"

// How Python spells the options of the ops on images.
namespace warmfuse::python {

template <>
struct Spelling<PadMode> {
  static constexpr std::string_view option = "the padding mode";
  static constexpr std::array names = {std::pair("zeros", PadMode::Zeros), std::pair("reflect", PadMode::Reflect),
                                       std::pair("replicate", PadMode::Replicate),
                                       std::pair("circular", PadMode::Circular)};
};

template <>
struct Spelling<InterpolateMode> {
  using enum InterpolateMode;
  static constexpr std::string_view option = "mode";
  static constexpr std::array names = {std::pair("nearest", Nearest), std::pair("nearest-exact", NearestExact),
                                       std::pair("linear", Linear),   std::pair("bilinear", Bilinear),
                                       std::pair("bicubic", Bicubic), std::pair("trilinear", Trilinear),
                                       std::pair("area", Area)};
};

}  // namespace warmfuse::python

namespace nanobind::detail {

template <>
struct type_caster<warmfuse::ConvPadding> {
  NB_TYPE_CASTER(warmfuse::ConvPadding, const_name("str | int | collections.abc.Sequence[int]"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return isinstance<str>(source) ? try_cast(source, value.name) : try_cast(source, value.widths);
  }
  static handle from_cpp(const warmfuse::ConvPadding& padding, rv_policy policy, cleanup_list* cleanup) noexcept {
    return padding.name ? make_caster<std::string>::from_cpp(*padding.name, policy, cleanup)
                        : make_caster<warmfuse::Shape>::from_cpp(padding.widths, policy, cleanup);
  }
};

}  // namespace nanobind::detail
