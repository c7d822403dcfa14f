#pragma once

#include <cstdint>
#include <iterator>
#include <optional>
#include <random>
#include <string>
#include <string_view>

// Changes that keep an input's syntax, and so get past its parser.
namespace warmfuse::fuzz {

template <class List>
auto&& any_one(List&& list, std::mt19937& random) {
  return *std::next(std::begin(list), random() % std::size(list));
}

/// Mostly a small one, or a neighbour of `old`; else one at an edge of some type.
std::int64_t awkward_integer(std::int64_t old, std::mt19937& random);
double awkward_real(std::mt19937& random);
/// Empty, long, or not printable.
std::string awkward_text(std::mt19937& random);

/// Changes one value of `input`, if that is JSON, or else of one of its lines that is.
std::optional<std::string> mutated_json(std::string_view input, std::mt19937& random);

}  // namespace warmfuse::fuzz
