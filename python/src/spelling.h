#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "support/error.h"
#include "warmfuse/ops/functional.h"
#include "warmfuse/precision.h"

// The options that are enumerators in C++ and strings in Python.
namespace warmfuse::python {

template <class Enum>
struct Spelling;

template <>
struct Spelling<Reduction> {
  static constexpr std::string_view option = "reduction";
  static constexpr std::array names = {std::pair("none", Reduction::None), std::pair("mean", Reduction::Mean),
                                       std::pair("sum", Reduction::Sum)};
};

template <>
struct Spelling<Approximate> {
  static constexpr std::string_view option = "approximate";
  static constexpr std::array names = {std::pair("none", Approximate::None), std::pair("tanh", Approximate::Tanh)};
};

template <>
struct Spelling<Float32MatmulPrecision> {
  static constexpr std::string_view option = "precision";
  static constexpr std::array names = {std::pair("highest", Float32MatmulPrecision::Highest),
                                       std::pair("high", Float32MatmulPrecision::High),
                                       std::pair("medium", Float32MatmulPrecision::Medium)};
};

template <class Enum>
Enum named(std::string_view op, std::string_view name) {
  const auto& names = Spelling<Enum>::names;
  for (const auto& [spelt, value] : names) {
    if (name == spelt) return value;
  }
  std::string choices;
  for (const auto& entry : names)
    choices += fmt::format(R"({}"{}")", choices.empty() ? "" : &entry == &names.back() ? " or " : ", ", entry.first);
  fail(R"({}: {} is "{}", and must be {})", op, Spelling<Enum>::option, name, choices);
}

template <class Enum>
const char* spelling_of(Enum value) {
  return std::ranges::find(Spelling<Enum>::names, value, &std::pair<const char*, Enum>::second)->first;
}

}  // namespace warmfuse::python
