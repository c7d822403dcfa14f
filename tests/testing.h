#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "oracle.h"
#include "warmfuse/jit.h"
#include "warmfuse/random.h"
#include "warmfuse/tensor.h"

// Assertions on tensors, for all tests.
namespace warmfuse::test {

inline constexpr float inf = std::numeric_limits<float>::infinity();
inline constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// For float32, as a share of a tensor's largest magnitude.
inline constexpr double default_tolerance = 1e-5;

/// Whether no element is further from `expected` than `tolerance` times the largest finite magnitude in `expected`.
/// Infinities must match, and NaN equals NaN.
inline ::testing::AssertionResult all_close(const std::vector<double>& actual, const std::vector<double>& expected,
                                            double tolerance) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " elements, expected " << expected.size();
  }
  double largest = 0;
  for (const double value : expected) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    if (std::abs(actual[i] - expected[i]) <= tolerance * largest) continue;
    return ::testing::AssertionFailure() << "element " << i << " is " << actual[i] << ", expected " << expected[i]
                                         << " within " << tolerance * largest;
  }
  return ::testing::AssertionSuccess();
}

/// The same for tensors, whose dtypes and shapes must agree. Integers must be equal, and so are two undefined tensors.
inline ::testing::AssertionResult all_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  const auto type_of = [](const Tensor& tensor) {
    return tensor.defined() ? std::string(name_of(tensor.dtype())) + to_string(tensor.shape()) : "undefined";
  };
  if (type_of(actual) != type_of(expected)) {
    return ::testing::AssertionFailure() << "got " << type_of(actual) << ", expected " << type_of(expected);
  }
  if (!actual.defined()) return ::testing::AssertionSuccess();
  if (is_floating(actual.dtype()))
    return all_close(actual.to_vector<double>(), expected.to_vector<double>(), tolerance);
  if (actual.to_vector<std::int64_t>() == expected.to_vector<std::int64_t>()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "got " << actual << ", expected " << expected;
}

/// Reports a failed `result` at the line of the test, and not at a line of this file.
inline void report(const ::testing::AssertionResult& result, const std::source_location& where) {
  if (!result) ADD_FAILURE_AT(where.file_name(), static_cast<int>(where.line())) << result.message();
}

inline void expect_close(const Tensor& actual, const Tensor& expected, double tolerance = default_tolerance,
                         const std::source_location& where = std::source_location::current()) {
  report(all_close(actual, expected, tolerance), where);
}

inline void expect_close(const Tensors& actual, const Tensors& expected, double tolerance = default_tolerance,
                         const std::source_location& where = std::source_location::current()) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    report(all_close(actual[i], expected[i], tolerance) << " in tensor " << i, where);
  }
}

/// Compares the elements in row-major order, whatever the dtype and shape. Integers must be equal.
inline void expect_values(const Tensor& actual, const std::vector<double>& expected, double tolerance = 1e-6,
                          const std::source_location& where = std::source_location::current()) {
  report(all_close(actual.to_vector<double>(), expected, is_floating(actual.dtype()) ? tolerance : 0), where);
}

/// Expects `body` to throw an Error whose message contains `text`.
inline void expect_error(const std::function<void()>& body, std::string_view text,
                         const std::source_location& where = std::source_location::current()) {
  try {
    body();
    report(::testing::AssertionFailure() << "expected an error that contains \"" << text << '"', where);
  } catch (const Error& error) {
    const bool found = std::string_view(error.what()).find(text) != std::string_view::npos;
    report(::testing::AssertionResult(found) << "the error \"" << error.what() << "\" lacks \"" << text << '"', where);
  }
}

/// `function(args...)` as the oracle computes it. The random generator is left as it was.
template <class Callable, class... Args>
auto by_oracle(const Callable& function, const Args&... args) {
  const RandomState state = get_rng_state();
  const OracleScope oracle;
  auto result = function(args...);
  set_rng_state(state);
  return result;
}

/// Calls `function`, compiled or not, twice: by the oracle and by generated code. It returns a Tensor or Tensors.
template <class Callable, class... Args>
void expect_matches_oracle(const Callable& function, const Args&... args) {
  const auto expected = by_oracle(function, args...);
  expect_close(function(args...), expected);
}

}  // namespace warmfuse::test
