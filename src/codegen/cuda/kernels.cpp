#include "codegen/cuda/kernels.h"

#include <array>

#include "support/error.h"

namespace warmfuse::codegen::cuda {
namespace {

template <class Enum, std::size_t Count>
const char* pick(Enum value, const std::array<const char*, Count>& names) {
  return names.at(static_cast<std::size_t>(value));
}

const char* stem_of(const LoopSpec& spec) { return pick(spec.form.mapping, std::array{"map", "rows", "long_rows"}); }
const char* stem_of(const AttentionSpec& spec) {
  return pick(spec.pass, std::array{"attention", "attention_queries", "attention_keys"});
}
const char* stem_of(const GroupedSpec& /*spec*/) { return "grouped_matmul"; }
const char* stem_of(const FixedSpec& spec) {
  return pick(spec.kind, std::array{"relay", "check", "scan", "long_scan", "sort", "matmul", "transpose"});
}

}  // namespace

cache::Key key_of(const Kernel& kernel) {
  cache::Hasher hasher;
  hasher.add(std::string_view(WARMFUSE_EMITTER_VERSION)).add(kernel.index());
  std::visit([&](const auto& spec) { hash_into(hasher, spec); }, kernel);
  return hasher.finish();
}

std::string name_of(const Kernel& kernel) {
  return fmt::format("wf_{}_{:08x}", std::visit([](const auto& spec) { return stem_of(spec); }, kernel),
                     key_of(kernel).low >> 32);
}

std::string source_of(const Kernel& kernel) {
  return std::visit([&](const auto& spec) { return emit(spec, name_of(kernel)); }, kernel);
}

}  // namespace warmfuse::codegen::cuda
