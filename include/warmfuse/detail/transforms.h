#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// What random ops do under `vmap`.
enum class Randomness : std::uint8_t {
  Error,      ///< They throw.
  Same,       ///< All examples get the same numbers.
  Different,  ///< Each example gets its own.
};

/// The dimension along which a tensor has its examples; `std::nullopt` if all examples share it.
using MapDim = std::optional<std::int64_t>;

/// The options of `scan`.
struct ScanOptions {
  /// Whether it starts with the last step. Each step's result is stacked where its input was.
  bool reverse = false;
  /// The number of steps, for a scan that has no tensor to go through.
  std::optional<std::int64_t> length = std::nullopt;
};

// The transforms of func.h and scan.h, on lists of tensors. `op` opens their messages.
namespace detail {

struct Results {
  Tensors outputs = {};
  /// For a derivative: further results, which are not differentiated. For a scan: those that are stacked.
  Tensors aux = {};
  /// For `vmap`: one for each output.
  std::vector<MapDim> dims = {};
};
using FlatFunction = std::function<Results(const Tensors&)>;

struct Derivative {
  Tensors outputs = {};
  Tensors aux = {};
  Tensors derivatives = {};
};

struct Pullback {
  Tensors outputs;
  Tensors aux;
  /// From a cotangent for each output to a gradient for each primal.
  std::function<Tensors(const Tensors&)> gradients;
};

Tensors vmap(std::string_view op, const FlatFunction& function, const Tensors& arguments,
             const std::vector<MapDim>& dims, Randomness randomness);
/// `dims`, or its only entry `count` times.
std::vector<MapDim> dim_of_each(std::string_view what, const std::vector<MapDim>& dims, std::size_t count);

/// One derivative for each primal.
Derivative grad(std::string_view op, const FlatFunction& function, const Tensors& primals);
/// One for each output.
Derivative jvp(std::string_view op, const FlatFunction& function, const Tensors& primals, const Tensors& tangents);
Pullback vjp(std::string_view op, const FlatFunction& function, const Tensors& primals);
/// For each output in turn, one for each primal. The outputs themselves are left out.
Derivative jacrev(std::string_view op, const FlatFunction& function, const Tensors& primals);
Derivative jacfwd(std::string_view op, const FlatFunction& function, const Tensors& primals, Randomness randomness);

/// `body` takes the carry and then one step of each of `xs`. Its outputs are the next carry.
Results scan(const FlatFunction& body, const Tensors& carry, const Tensors& xs, const ScanOptions& options);
/// `function` gives its results as `aux`.
Tensors call_subprogram(const FlatFunction& function, const Tensors& arguments);

/// Records `body`, so that no compiled function in it replays a capture.
void call_uncaptured(const std::function<void()>& body);

}  // namespace detail
}  // namespace warmfuse

#pragma GCC visibility pop
