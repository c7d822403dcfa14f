#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// Everything that warmfuse parses, in a form that both the tests and libFuzzer can feed.
namespace warmfuse::fuzz {

struct Reader {
  std::string_view name;
  /// Inputs that it accepts, mostly written by warmfuse itself.
  std::vector<std::string> (*seeds)();
  /// Whether it accepts `input`. Throws unless that, or the refusal, was clean.
  bool (*read)(std::string_view input);
};

std::span<const Reader> readers();

}  // namespace warmfuse::fuzz
