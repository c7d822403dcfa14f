#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "warmfuse/detail/transforms.h"
#include "warmfuse/detail/tree_map.h"
#include "warmfuse/error.h"
#include "warmfuse/nn/module.h"

#pragma GCC visibility push(default)

// Transforms of functions, with the meanings of torch.func. Arguments and results are trees: tensors, or vectors,
// arrays, tuples, pairs, ordered maps and optionals of trees. Any other argument is passed on as it is.
namespace warmfuse {

/// The options of `vmap`.
struct VmapOptions {
  /// Where the examples are in the tensors of each argument, or one entry for all arguments.
  std::vector<MapDim> in_dims = {0};
  /// Where they go in each tensor of the result, or one entry for all.
  std::vector<MapDim> out_dims = {0};
  /// What random ops do.
  Randomness randomness = Randomness::Error;
};

/// The type of `has_aux`.
struct HasAux {};
/// Says that the function returns a pair, whose second part is handed back and not differentiated.
inline constexpr HasAux has_aux;

namespace detail {

/// The arguments at these positions; at none, the first. Several make a tuple.
template <std::size_t... Argnums>
struct Chosen {
  template <class All>
  static auto of(const All& arguments) {
    if constexpr (sizeof...(Argnums) <= 1) {
      return std::get<(Argnums + ... + 0)>(arguments);
    } else {
      return std::make_tuple(std::get<Argnums>(arguments)...);
    }
  }

  /// Argument `I`, from `chosen` if it is there.
  template <std::size_t I, class Tree, class All>
  static const auto& argument(const Tree& chosen, const All& arguments) {
    constexpr std::size_t count = ((Argnums == I ? 1 : 0) + ... + (sizeof...(Argnums) == 0 && I == 0 ? 1 : 0));
    static_assert(count <= 1, "an argument is chosen twice");
    if constexpr (count == 0) {
      return std::get<I>(arguments);
    } else if constexpr (sizeof...(Argnums) <= 1) {
      return chosen;
    } else {
      constexpr std::array positions{Argnums...};
      return std::get<std::ranges::find(positions, I) - positions.begin()>(chosen);
    }
  }

  /// `function` as one of the chosen arguments alone.
  template <class F, class All>
  static auto bind(const F& function, const All& arguments) {
    return [&](const auto& chosen) {
      return [&]<std::size_t... I>(std::index_sequence<I...>) {
        return function(argument<I>(chosen, arguments)...);
      }(std::make_index_sequence<std::tuple_size_v<All>>());
    };
  }
};

/// A function of one tree as a `FlatFunction`. It keeps the result, as the pattern for the transform's own.
template <bool WithAux, class F, class Primals>
class Flattened {
 public:
  Flattened(const F& function, const Primals& primals) : function_(function), primals_(primals) {}

  Results operator()(const Tensors& tensors) const {
    returned_.emplace(function_(TensorQueue(tensors).fill(primals_)));
    if constexpr (WithAux) {
      return {.outputs = tensors_in(output()), .aux = tensors_in(std::get<1>(*returned_))};
    } else {
      return {.outputs = tensors_in(output())};
    }
  }

  const auto& output() const {
    if constexpr (WithAux) {
      return std::get<0>(*returned_);
    } else {
      return *returned_;
    }
  }

  /// `parts`, and then the auxiliary result if there is one: alone, as a pair or as a tuple.
  template <class... Parts>
  auto with_aux(const Tensors& aux, Parts... parts) const {
    if constexpr (WithAux) {
      return grouped(std::move(parts)..., TensorQueue(aux).fill(std::get<1>(*returned_)));
    } else {
      return grouped(std::move(parts)...);
    }
  }

 private:
  template <class... Parts>
  static auto grouped(Parts... parts) {
    if constexpr (sizeof...(Parts) == 1) {
      return (parts, ...);
    } else if constexpr (sizeof...(Parts) == 2) {
      return std::pair<Parts...>(std::move(parts)...);
    } else {
      return std::tuple<Parts...>(std::move(parts)...);
    }
  }

  using Returned = std::decay_t<std::invoke_result_t<const F&, const Primals&>>;
  static_assert(is_tree<Returned>(), "a transformed function must return tensors, or containers of them");

  const F& function_;
  const Primals& primals_;
  mutable std::optional<Returned> returned_;
};

/// The function that gives `finish(flattened, primals)` for the chosen arguments.
template <bool WithAux, std::size_t... Argnums, class F, class Finish>
auto by_arguments(F function, Finish finish) {
  return [function = std::move(function), finish](const auto&... args) {
    const auto arguments = std::tie(args...);
    const auto primals = Chosen<Argnums...>::of(arguments);
    static_assert(holds_tensors<decltype(primals)>(), "only tensors, and containers of them, have derivatives");
    const auto bound = Chosen<Argnums...>::bind(function, arguments);
    return finish(Flattened<WithAux, decltype(bound), std::decay_t<decltype(primals)>>(bound, primals), primals);
  };
}

template <bool WithAux, bool WithValue, std::size_t... Argnums, class F>
auto gradient_function(F function) {
  return by_arguments<WithAux, Argnums...>(std::move(function), [](const auto& flat, const auto& primals) {
    const Derivative result = detail::grad("grad", std::cref(flat), tensors_in(primals));
    auto grads = TensorQueue(result.derivatives).fill(primals);
    if constexpr (WithValue) {
      return std::pair(std::move(grads), flat.with_aux(result.aux, result.outputs[0]));
    } else {
      return flat.with_aux(result.aux, std::move(grads));
    }
  });
}

/// In forward mode if there is a `randomness`.
template <bool WithAux, std::size_t... Argnums, class F>
auto jacobian_function(F function, std::optional<Randomness> randomness) {
  return by_arguments<WithAux, Argnums...>(std::move(function), [=](const auto& flat, const auto& primals) {
    const Derivative result = randomness ? detail::jacfwd("jacfwd", std::cref(flat), tensors_in(primals), *randomness)
                                         : detail::jacrev("jacrev", std::cref(flat), tensors_in(primals));
    TensorQueue blocks(result.derivatives);
    return flat.with_aux(result.aux,
                         map_tensors(flat.output(), [&](const Tensor& /*output*/) { return blocks.fill(primals); }));
  });
}

template <bool WithAux, class F, class... Primals>
auto push_forward(const F& function, const std::tuple<Primals...>& primals, const std::tuple<Primals...>& tangents) {
  if (!same_structure(primals, tangents)) throw Error("jvp: the tangents do not have the structure of the primals");
  const auto spread = [&](const auto& arguments) { return std::apply(function, arguments); };
  const Flattened<WithAux, decltype(spread), std::tuple<Primals...>> flat(spread, primals);
  const Derivative result = detail::jvp("jvp", std::cref(flat), tensors_in(primals), tensors_in(tangents));
  return flat.with_aux(result.aux, TensorQueue(result.outputs).fill(flat.output()),
                       TensorQueue(result.derivatives).fill(flat.output()));
}

template <bool WithAux, class F, class... Primals>
auto pull_back(const F& function, const std::tuple<Primals...>& primals) {
  const auto spread = [&](const auto& arguments) { return std::apply(function, arguments); };
  const Flattened<WithAux, decltype(spread), std::tuple<Primals...>> flat(spread, primals);
  const Pullback result = detail::vjp("vjp", std::cref(flat), tensors_in(primals));
  const auto output = TensorQueue(result.outputs).fill(flat.output());
  const auto gradients = [output, primals, flat_gradients = result.gradients](const decltype(output)& cotangents) {
    if (!same_structure(output, cotangents)) throw Error("vjp: the cotangents do not have the structure of the result");
    const Tensors grads = flat_gradients(tensors_in(cotangents));
    return TensorQueue(grads).fill(primals);
  };
  return flat.with_aux(result.aux, output, gradients);
}

}  // namespace detail

/// The function that does for a batch what `function` does for one example, as one program.
template <class F>
auto vmap(F function, VmapOptions options = {}) {
  return [function = std::move(function), options = std::move(options)](const auto&... args) {
    using Returned = std::decay_t<decltype(function(args...))>;
    static_assert(detail::is_tree<Returned>() && detail::holds_tensors<Returned>(),
                  "a mapped function must return tensors, or containers of them");
    const std::vector<MapDim> argument_dims = detail::dim_of_each("in_dims", options.in_dims, sizeof...(args));
    std::vector<MapDim> dims;
    auto dim = argument_dims.begin();
    const auto add_dims = [&](const auto& argument) {
      if (*dim && !detail::holds_tensors<decltype(argument)>())
        throw Error("vmap: an argument that is no tensor or container of tensors needs std::nullopt in in_dims");
      dims.insert(dims.end(), detail::tensors_in(argument).size(), *dim++);
    };
    (add_dims(args), ...);

    std::optional<Returned> returned;
    const auto flat = [&](const Tensors& tensors) {
      detail::TensorQueue examples(tensors);
      returned.emplace(std::apply(function, std::tuple<decltype(examples.fill(args))...>{examples.fill(args)...}));
      const Tensors outputs = detail::tensors_in(*returned);
      return detail::Results{.outputs = outputs,
                             .dims = detail::dim_of_each("out_dims", options.out_dims, outputs.size())};
    };
    const Tensors results = detail::vmap("vmap", flat, detail::tensors_in(args...), dims, options.randomness);
    return detail::TensorQueue(results).fill(*returned);
  };
}

/// The result of `function` at `primals`, and its derivative in the direction of `tangents`.
template <class F, class... Primals>
auto jvp(const F& function, const std::tuple<Primals...>& primals, const std::tuple<Primals...>& tangents) {
  return detail::push_forward<false>(function, primals, tangents);
}
/// The same, and the auxiliary result.
template <class F, class... Primals>
auto jvp(const F& function, const std::tuple<Primals...>& primals, const std::tuple<Primals...>& tangents,
         HasAux /*has_aux*/) {
  return detail::push_forward<true>(function, primals, tangents);
}

/// The result of `function` at `primals`, and a function from that result's cotangents to a tuple of the primals'
/// gradients, which may be called any number of times.
template <class F, class... Primals>
auto vjp(const F& function, const Primals&... primals) {
  return detail::pull_back<false>(function, std::tuple<Primals...>(primals...));
}
/// The same, and the auxiliary result.
template <class F, class... Primals>
auto vjp(const F& function, HasAux /*has_aux*/, const Primals&... primals) {
  return detail::pull_back<true>(function, std::tuple<Primals...>(primals...));
}

/// The function that gives the Jacobian of `function` by its first argument, or by those at `Argnums`, a row at a time.
/// In place of each tensor of the result it has a tree like that argument, or a tuple of them.
template <std::size_t... Argnums, class F>
auto jacrev(F function) {
  return detail::jacobian_function<false, Argnums...>(std::move(function), std::nullopt);
}
/// The same, paired with the auxiliary result.
template <std::size_t... Argnums, class F>
auto jacrev(F function, HasAux /*has_aux*/) {
  return detail::jacobian_function<true, Argnums...>(std::move(function), std::nullopt);
}

/// As `jacrev`, a column at a time: the cheaper way if the arguments have fewer elements than the result.
template <std::size_t... Argnums, class F>
auto jacfwd(F function, Randomness randomness = Randomness::Error) {
  return detail::jacobian_function<false, Argnums...>(std::move(function), randomness);
}
/// The same, paired with the auxiliary result.
template <std::size_t... Argnums, class F>
auto jacfwd(F function, HasAux /*has_aux*/, Randomness randomness = Randomness::Error) {
  return detail::jacobian_function<true, Argnums...>(std::move(function), randomness);
}

/// `jacfwd` of `jacrev`.
template <std::size_t... Argnums, class F>
auto hessian(F function) {
  return jacfwd<Argnums...>(jacrev<Argnums...>(std::move(function)));
}

/// All the transforms, and those whose names mean something else outside it.
namespace func {

using warmfuse::hessian;
using warmfuse::jacfwd;
using warmfuse::jacrev;
using warmfuse::jvp;
using warmfuse::vjp;
using warmfuse::vmap;

/// The function that gives the gradient of a 0-d result by the first argument, or a tuple of those by `Argnums`.
template <std::size_t... Argnums, class F>
auto grad(F function) {
  return detail::gradient_function<false, false, Argnums...>(std::move(function));
}
/// The same, paired with the auxiliary result.
template <std::size_t... Argnums, class F>
auto grad(F function, HasAux /*has_aux*/) {
  return detail::gradient_function<true, false, Argnums...>(std::move(function));
}

/// As `grad`, paired with what `function` returns.
template <std::size_t... Argnums, class F>
auto grad_and_value(F function) {
  return detail::gradient_function<false, true, Argnums...>(std::move(function));
}
/// The same for a function that has an auxiliary result.
template <std::size_t... Argnums, class F>
auto grad_and_value(F function, HasAux /*has_aux*/) {
  return detail::gradient_function<true, true, Argnums...>(std::move(function));
}

/// `module(args...)` with `tensors` in place of the parameters and buffers of those names, and of those tied to them.
/// No other thread may use the module meanwhile.
template <class M, class... Args>
auto functional_call(M& module, const NamedTensors& tensors, Args&&... args) {
  std::optional<std::decay_t<decltype(module(std::forward<Args>(args)...))>> result;
  module.with_tensors(tensors, [&] { result.emplace(module(std::forward<Args>(args)...)); });
  return std::move(result).value();
}

}  // namespace func
}  // namespace warmfuse

#pragma GCC visibility pop
