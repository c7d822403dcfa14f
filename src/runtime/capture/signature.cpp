#include "runtime/capture/signature.h"

#include <unordered_map>
#include <unordered_set>

#include "support/error.h"

namespace warmfuse::runtime {
namespace {

/// Hands out names that differ from each other.
class Namer {
 public:
  explicit Namer(const Names& names) {
    const auto take = [&](const std::string& name) {
      if (!taken_.insert(name).second) fail("trace: the name '{}' is given twice", name);
    };
    for (const std::string& name : names.arguments) take(name);
    for (const std::string& name : names.outputs) take(name);
    for (const auto& [name, tensor] : names.state) {
      take(name);
      impl_of("trace", tensor);
      of_elements_.try_emplace(elements_of(*tensor.impl(), true), name);
    }
    for (const auto& [name, tensor] : names.state) {
      if (const TensorPtr& gradient = tensor.impl()->grad.impl())
        of_elements_.try_emplace(elements_of(*gradient, true), of_gradient(*tensor.impl()));
    }
  }

  std::string fresh(std::string name) {
    while (!taken_.insert(name).second) name += '_';
    return name;
  }
  std::string given_or_numbered(const std::vector<std::string>& given, std::string_view kind, std::size_t position) {
    return position < given.size() ? given[position] : fresh(fmt::format("{}_{}", kind, position));
  }
  std::string of_state(const TensorImpl& tensor, bool of_view) {
    std::string& name = of_elements_[elements_of(tensor, of_view)];
    return name.empty() ? name = fresh(fmt::format("state_{}", unnamed_++)) : name;
  }
  std::string of_gradient(const TensorImpl& owner) {
    std::string& name = of_gradient_[&owner];
    return name.empty() ? name = fresh(of_state(owner, true) + ".grad") : name;
  }

 private:
  static const void* elements_of(const TensorImpl& tensor, bool of_view) {
    return of_view && tensor.view ? static_cast<const void*>(tensor.view.get()) : tensor.storage.get();
  }

  std::unordered_set<std::string> taken_;
  std::unordered_map<const void*, std::string> of_elements_;
  std::unordered_map<const TensorImpl*, std::string> of_gradient_;
  int unnamed_ = 0;
};

}  // namespace

void give_names(Signature& signature, const Names& names) {
  Namer namer(names);
  int data = 0;
  for (Signature::Input& input : signature.inputs) {
    switch (input.kind) {
      case Signature::Kind::Argument:
        input.name = namer.given_or_numbered(names.arguments, "argument", input.argument);
        break;
      case Signature::Kind::State: input.name = namer.of_state(*input.tensor, input.of_view); break;
      case Signature::Kind::Data: input.name = namer.fresh(fmt::format("data_{}", data++)); break;
    }
  }
  for (Signature::Write& write : signature.writes)
    write.name = write.of_gradient ? namer.of_gradient(*write.tensor) : namer.of_state(*write.tensor, false);
  for (std::size_t i = 0; i < signature.outputs.size(); ++i)
    signature.outputs[i] = namer.given_or_numbered(names.outputs, "output", i);
}

}  // namespace warmfuse::runtime
