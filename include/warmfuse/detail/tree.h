#pragma once

#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include "warmfuse/ops/reduction.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// A tree is a tensor, a plain value, or a vector, tuple, map or optional of trees. The functions on trees are hidden,
// so that a library which uses them does not export its instances.
namespace warmfuse::detail {

/// A tree taken apart: where its tensors are, and everything else as bytes.
struct Leaves {
  std::vector<Tensor*> tensors;
  std::string structure;
};

template <class T>
concept Plain = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };

template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

template <class T>
concept Container = std::ranges::sized_range<T> && !std::ranges::view<T>;

template <class T>
concept Text = std::same_as<T, const char*> || std::same_as<T, std::string_view>;

template <class T>
constexpr bool is_tree() {
  using Bare = std::remove_cv_t<T>;
  if constexpr (std::same_as<T, Tensor> || std::same_as<T, ValuesAndIndices> || Plain<Bare> || Text<Bare>) {
    return true;
  } else if constexpr (Optional<Bare>) {
    return is_tree<typename Bare::value_type>();
  } else if constexpr (Container<Bare>) {
    return is_tree<std::ranges::range_value_t<Bare>>();
  } else if constexpr (TupleLike<Bare>) {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return (is_tree<std::tuple_element_t<I, Bare>>() && ...);
    }(std::make_index_sequence<std::tuple_size_v<Bare>>());
  } else {
    return false;
  }
}

template <Plain T>
[[gnu::visibility("hidden")]] void append_bytes(T value, std::string& bytes) {
  bytes += typeid(T).name();  // 1 and 1U differ, though their bytes do not.
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class T>
[[gnu::visibility("hidden")]] void flatten(T& tree, Leaves& leaves) {
  using Bare = std::remove_cv_t<T>;
  if constexpr (std::same_as<T, Tensor>) {
    leaves.structure += tree.defined() ? 'T' : 'U';
    if (tree.defined()) leaves.tensors.push_back(&tree);
  } else if constexpr (std::same_as<T, ValuesAndIndices>) {
    flatten(tree.values, leaves);
    flatten(tree.indices, leaves);
  } else if constexpr (Text<Bare>) {
    const std::string_view text = tree;
    append_bytes(text.size(), leaves.structure);
    leaves.structure += text;
  } else if constexpr (Plain<Bare>) {
    append_bytes(tree, leaves.structure);
  } else if constexpr (Optional<Bare>) {
    append_bytes(tree.has_value(), leaves.structure);
    if (tree.has_value()) flatten(*tree, leaves);
  } else if constexpr (Container<Bare>) {
    append_bytes(std::ranges::size(tree), leaves.structure);
    if constexpr (Plain<std::ranges::range_value_t<Bare>>) {
      for (const std::ranges::range_value_t<Bare> item : tree) append_bytes(item, leaves.structure);
    } else {
      for (auto& item : tree) flatten(item, leaves);
    }
  } else {
    leaves.structure += '(';
    std::apply([&](auto&... items) { (flatten(items, leaves), ...); }, tree);
    leaves.structure += ')';
  }
}

}  // namespace warmfuse::detail

#pragma GCC visibility pop
