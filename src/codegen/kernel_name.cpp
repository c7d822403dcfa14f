#include "codegen/kernel_name.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace warmfuse::codegen {
namespace {

constexpr std::size_t most_words = 6;
constexpr std::size_t key_digits = 8;

/// Empty for a step that only fetches a value.
std::string_view word_for(const Step& step) {
  if (step.kind == Step::Kind::Compute) return info(step.op).name;
  if (step.kind == Step::Kind::Reduce)
    return step.op == ir::Op::Add ? "sum" : step.op == ir::Op::Maximum ? "max" : "min";
  return step.kind == Step::Kind::Gather ? "gather" : step.kind == Step::Kind::Random ? "random" : "";
}

}  // namespace

std::string kernel_name(std::string_view what, const cache::Key& key) {
  std::string name = "wf_";
  for (const char c : what) {
    const bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
    if (plain || name.back() != '_') name += plain ? c : '_';
  }
  if (name.back() != '_') name += '_';
  return name + to_string(key).substr(0, key_digits);
}

std::string kernel_name(const LoopKernel& kernel, const cache::Key& key) {
  std::vector<std::string_view> words;
  const auto add = [&](std::string_view word) {
    if (!word.empty() && words.size() < most_words && std::ranges::find(words, word) == words.end())
      words.push_back(word);
  };
  for (const Step& step : kernel.steps) add(word_for(step));
  for (const Store& store : kernel.stores) add(store.index >= 0 ? "scatter" : store.op != ir::Op::Copy ? "fold" : "");
  if (words.empty()) add("copy");
  return kernel_name(fmt::to_string(fmt::join(words, "_")), key);
}

}  // namespace warmfuse::codegen
