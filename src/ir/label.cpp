#include "ir/label.h"

#include <string>
#include <unordered_map>

#include "cache/key.h"
#include "support/process_mutex.h"

namespace warmfuse::ir {
namespace {

std::unordered_map<Label, std::string>& texts() {
  // Never destroyed: static tensors may still record at exit.
  static auto* const instance = new std::unordered_map<Label, std::string>;
  return *instance;
}

}  // namespace

Label intern(std::string_view text) {
  if (text.empty()) return 0;
  const auto label = static_cast<Label>(cache::hash_bytes(text).low);
  const std::scoped_lock lock(process_mutex(Lock::Labels));
  texts().try_emplace(label, text);
  return label;
}

std::string_view text_of(Label label) {
  const std::scoped_lock lock(process_mutex(Lock::Labels));
  const auto found = texts().find(label);
  return found == texts().end() ? std::string_view() : found->second;
}

}  // namespace warmfuse::ir
