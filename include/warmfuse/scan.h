#pragma once

#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

#include "warmfuse/detail/transforms.h"
#include "warmfuse/detail/tree_map.h"
#include "warmfuse/error.h"

#pragma GCC visibility push(default)

// Functions that are compiled once however often they run. Their arguments and results are trees, as in func.h.
namespace warmfuse {

/// Runs `body(carry, x)` for each `x` along the first dimension of the tensors in `xs`. The body returns a pair: the
/// next carry, and a result. This gives a pair too: the last carry, and the results stacked along a first dimension.
///
/// The body is called once, to record it, so the time to compile does not grow with the number of steps.
template <class F, class Carry, class Xs>
auto scan(const F& body, const Carry& carry, const Xs& xs, const ScanOptions& options = {}) {
  using Step = std::decay_t<std::invoke_result_t<const F&, const Carry&, const Xs&>>;
  static_assert(detail::is_tree<Step>() && detail::is_tree<Carry>() && detail::is_tree<Xs>(),
                "a scan takes and returns tensors, or containers of them");
  std::optional<Step> step;
  const auto flat = [&](const Tensors& tensors) {
    detail::TensorQueue given(tensors);
    const Carry carried = given.fill(carry);
    const auto& [next, result] = step.emplace(body(carried, given.fill(xs)));
    if (!detail::same_structure<Carry>(carry, next))
      throw Error("scan: the body returns a carry that differs from the first in more than its tensors");
    return detail::Results{.outputs = detail::tensors_in(next), .aux = detail::tensors_in(result)};
  };
  const detail::Results results = detail::scan(flat, detail::tensors_in(carry), detail::tensors_in(xs), options);
  return std::make_pair(detail::TensorQueue(results.outputs).fill(carry),
                        detail::TensorQueue(results.aux).fill(std::get<1>(*step)));
}

/// `function`, compiled as a program of its own. Within a compiled function, the calls that record the same ops are
/// differentiated, fused and planned once, whichever parameters they use. It suits the layers of a deep model.
template <class F>
auto subprogram(F function) {
  return [function = std::move(function)](const auto&... args) {
    using Returned = std::decay_t<decltype(function(args...))>;
    static_assert(detail::is_tree<Returned>(), "a subprogram must return tensors, or containers of them");
    std::optional<Returned> returned;
    const auto flat = [&](const Tensors& tensors) {
      detail::TensorQueue given(tensors);
      returned.emplace(std::apply(function, std::tuple<decltype(given.fill(args))...>{given.fill(args)...}));
      return detail::Results{.aux = detail::tensors_in(*returned)};
    };
    const Tensors results = detail::call_subprogram(flat, detail::tensors_in(args...));
    return Returned(detail::TensorQueue(results).fill(*returned));
  };
}

}  // namespace warmfuse

#pragma GCC visibility pop
