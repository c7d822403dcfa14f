#pragma once

#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

// Everything that warmfuse parses, in a form that both the tests and libFuzzer can feed.
namespace warmfuse::fuzz {

using Inputs = std::vector<std::string>;

struct Reader {
  std::string_view name;
  /// Inputs that it accepts.
  Inputs (*seeds)();
  /// Whether it accepts `input`. Throws unless that, or the refusal, was clean.
  bool (*read)(std::string_view input);
  /// If it is there, it changes an input by its structure, and gives nothing for one that has lost that.
  std::optional<std::string> (*mutate)(std::string_view input, std::mt19937& random) = nullptr;
  /// How many inputs the tests try.
  int rounds = 2000;
};

std::vector<Reader> tensor_readers();
std::vector<Reader> own_readers();
std::vector<Reader> text_readers();
std::vector<Reader> onnx_readers();

/// All of those that this build has.
const std::vector<Reader>& readers();

}  // namespace warmfuse::fuzz
