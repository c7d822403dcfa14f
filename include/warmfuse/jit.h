#pragma once

#include <any>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "warmfuse/detail/opaque.h"
#include "warmfuse/detail/tree.h"
#include "warmfuse/stats.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// When a compiled function's body runs.
enum class Capture : std::uint8_t {
  /// On every call, but only to record. Any C++ works: branches, loops, recursion, reading values.
  Always,
  /// Once per signature. For a body that depends only on its arguments, on tensors, and on modules and optimizers.
  Once,
};

/// The options of `jit`.
struct JitOptions {
  /// When the body runs.
  Capture capture = Capture::Always;
  /// Optional passes to leave out, by name; adds to WARMFUSE_DISABLE_PASSES.
  std::vector<std::string> disable_passes = {};
};

namespace detail {

template <class T>
const TensorImpl* impl_or_null(const T& argument) {
  if constexpr (std::same_as<T, Tensor>) {
    return argument.impl().get();
  } else {
    return nullptr;
  }
}

/// Passes a copy of an argument of type `Arg` as that one was passed, but never moves from it.
template <class Arg, class Copy>
decltype(auto) pass_as(Copy& copy) {
  if constexpr (!std::is_lvalue_reference_v<Arg>) {
    return Copy(copy);
  } else if constexpr (std::is_const_v<std::remove_reference_t<Arg>>) {
    return std::as_const(copy);
  } else {
    return copy;
  }
}

/// The part of `Function` that does not depend on the body's type.
class FunctionBase {
 public:
  FunctionBase(std::string name, const JitOptions& options);

  /// The name in messages, logs and traces.
  const std::string& name() const;
  /// What this function and its copies have done so far.
  Stats stats() const;

 protected:
  /// A result without its type: the value, and a way to reach its tensors.
  struct Result {
    std::any value;
    void (*flatten)(std::any& value, Leaves& leaves) = nullptr;
    /// The arguments as the body left them.
    Leaves arguments;
  };

  /// Whether this call may skip the body. A call inside another compiled function is recorded into that one.
  bool captures_once() const;
  /// `arguments` lets messages name an input by its position; those that are not tensors are null.
  void record(std::span<const TensorImpl* const> arguments, const std::function<void()>& body) const;
  /// Replays a matching capture, or else points `arguments` at stand-ins and records `body`.
  std::any replay_or_record(Leaves& arguments, const std::function<Result()>& body) const;
  [[noreturn]] void refuse_types() const;

 private:
  std::shared_ptr<FunctionState> state_;
};

}  // namespace detail

/// A compiled function. Copies share their statistics and captures; many threads may call one at once.
template <class Body>
class Function : public detail::FunctionBase {
 public:
  /// As `jit` does.
  Function(std::string name, Body body, const JitOptions& options = {})
      : FunctionBase(std::move(name), options), body_(std::move(body)) {}

  /// Returns what the body would.
  template <class... Args>
  auto operator()(Args&&... args) const {
    using Returned = std::decay_t<std::invoke_result_t<Body&, Args...>>;
    if constexpr (std::is_void_v<Returned>) {
      const auto with_result = [this](auto&&... passed) {
        body_(std::forward<decltype(passed)>(passed)...);
        return std::tuple<>();
      };
      call<std::tuple<>>(with_result, std::forward<Args>(args)...);
    } else {
      return call<Returned>(body_, std::forward<Args>(args)...);
    }
  }

 private:
  template <class Returned, class Callable, class... Args>
  Returned call(Callable& body, Args&&... args) const {
    if (!captures_once()) {
      std::optional<Returned> result;
      const std::array<const detail::TensorImpl*, sizeof...(Args)> tensors{detail::impl_or_null(args)...};
      const auto run = [&] { result.emplace(body(std::forward<Args>(args)...)); };
      record(tensors, std::cref(run));
      return std::move(result).value();
    }
    if constexpr (detail::is_tree<std::tuple<Returned, std::decay_t<Args>...>>()) {
      std::tuple<std::decay_t<Args>...> copies(args...);
      detail::Leaves leaves;
      detail::flatten(copies, leaves);
      const auto run = [&] {
        Result result;
        result.value =
            std::apply([&](auto&... copy) -> Returned { return body(detail::pass_as<Args>(copy)...); }, copies);
        result.flatten = [](std::any& value, detail::Leaves& out) {
          detail::flatten(std::any_cast<Returned&>(value), out);
        };
        detail::flatten(copies, result.arguments);
        return result;
      };
      return std::any_cast<Returned>(replay_or_record(leaves, std::cref(run)));
    } else {
      refuse_types();
    }
  }

  mutable Body body_;
};

/// Compiles `body`: each call is recorded as one program, fused, and run from a cache.
template <class Body>
Function<Body> jit(std::string name, Body body, const JitOptions& options = {}) {
  return {std::move(name), std::move(body), options};
}

/// The same, under the name "function".
template <class Body>
  requires(!std::is_convertible_v<Body, std::string>)
Function<Body> jit(Body body, const JitOptions& options = {}) {
  return {"function", std::move(body), options};
}

}  // namespace warmfuse

#pragma GCC visibility pop
