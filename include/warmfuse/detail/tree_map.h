#pragma once

#include <array>
#include <map>
#include <string>
#include <utility>

#include "warmfuse/detail/tree.h"

#pragma GCC visibility push(default)

// New trees from old ones. They are built and never assigned to, as overwriting a handle outdates captures.
namespace warmfuse::detail {

template <class T>
constexpr bool holds_tensors() {
  using Bare = std::remove_cvref_t<T>;
  if constexpr (std::same_as<Bare, Tensor> || std::same_as<Bare, ValuesAndIndices>) {
    return true;
  } else if constexpr (!is_tree<Bare>() || Plain<Bare> || Text<Bare>) {
    return false;
  } else if constexpr (Optional<Bare>) {
    return holds_tensors<typename Bare::value_type>();
  } else if constexpr (Container<Bare>) {
    return holds_tensors<std::ranges::range_value_t<Bare>>();
  } else {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return (holds_tensors<std::tuple_element_t<I, Bare>>() || ...);
    }(std::make_index_sequence<std::tuple_size_v<Bare>>());
  }
}

/// `tree` with `change(tensor)`, which may be a tree, in the place of each defined tensor, in order. What holds no
/// tensors comes back as a reference.
template <class T, class Change>
[[gnu::visibility("hidden")]] decltype(auto) map_tensors(const T& tree, const Change& change) {
  using Leaf = decltype(change(Tensor()));
  if constexpr (!holds_tensors<T>()) {
    return (tree);
  } else if constexpr (std::same_as<T, Tensor>) {
    return tree.defined() ? change(tree) : Leaf();
  } else if constexpr (std::same_as<T, ValuesAndIndices>) {
    return T{map_tensors(tree.values, change), map_tensors(tree.indices, change)};
  } else if constexpr (Optional<T>) {
    using Mapped = std::optional<decltype(map_tensors(*tree, change))>;
    return tree ? Mapped(map_tensors(*tree, change)) : Mapped();
  } else if constexpr (requires { typename T::mapped_type; }) {
    std::map<typename T::key_type, decltype(map_tensors(tree.begin()->second, change)), typename T::key_compare> items;
    for (const auto& [key, item] : tree) items.emplace(key, map_tensors(item, change));
    return items;
  } else if constexpr (!TupleLike<T>) {
    std::vector<decltype(map_tensors(*tree.begin(), change))> items;
    items.reserve(tree.size());
    for (const auto& item : tree) items.push_back(map_tensors(item, change));
    return items;
  } else {
    // Braces keep the order of the calls.
    const auto rebuild = [&](const auto&... items) {
      if constexpr (Container<T>) {
        return std::array{map_tensors(items, change)...};
      } else if constexpr (requires { typename T::first_type; }) {
        return std::pair<std::decay_t<decltype(map_tensors(items, change))>...>{map_tensors(items, change)...};
      } else {
        return std::tuple<std::decay_t<decltype(map_tensors(items, change))>...>{map_tensors(items, change)...};
      }
    };
    return std::apply(rebuild, tree);
  }
}

/// The defined tensors of the trees, in order.
template <class... Trees>
[[gnu::visibility("hidden")]] Tensors tensors_in(const Trees&... trees) {
  Tensors tensors;
  const auto collect = [&](const Tensor& tensor) { return tensors.emplace_back(tensor); };
  (static_cast<void>(map_tensors(trees, collect)), ...);
  return tensors;
}

/// Hands out the tensors of a list in turn, to take the places of a tree's.
class TensorQueue {
 public:
  explicit TensorQueue(const Tensors& tensors) : next_(tensors.begin()) {}

  template <class T>
  decltype(auto) fill(const T& tree) {
    return map_tensors(tree, [this](const Tensor& /*old*/) { return *next_++; });
  }

 private:
  Tensors::const_iterator next_;
};

/// Whether two trees differ only in their tensors.
template <class T>
[[gnu::visibility("hidden")]] bool same_structure(T a, T b) {
  Leaves first;
  Leaves second;
  flatten(a, first);
  flatten(b, second);
  return first.structure == second.structure;
}

}  // namespace warmfuse::detail

#pragma GCC visibility pop
