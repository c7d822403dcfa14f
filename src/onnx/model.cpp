#include <map>

#include "onnx/network.h"
#include "warmfuse/onnx.h"

namespace warmfuse::onnx {
namespace {

/// A module that stands for a start that several dotted names share.
class Branch : public nn::Module {
 public:
  using Module::register_buffer;
  using Module::register_module;
  using Module::register_parameter;
};

}  // namespace

struct Model::Parts {
  Parts(const std::filesystem::path& path, const LoadOptions& options) : network(path, options, state) {}

  /// The slots of all parameters and buffers.
  Tensors state;
  Network network;
};

Model::Model(const std::filesystem::path& path, const LoadOptions& options)
    : parts_(std::make_unique<Parts>(path, options)) {
  std::map<std::string, Branch*> branches;
  for (std::size_t i = 0; i < parts_->state.size(); ++i) {
    const auto& [name, is_parameter] = parts_->network.members()[i];
    Branch* owner = nullptr;
    std::size_t start = 0;
    for (std::size_t dot = name.find('.'); dot != std::string::npos; start = dot + 1, dot = name.find('.', start)) {
      Branch*& branch = branches[name.substr(0, dot)];
      if (branch == nullptr) {
        const auto made = std::make_shared<Branch>();
        const std::string part = name.substr(start, dot - start);
        owner == nullptr ? register_module(part, made) : owner->register_module(part, made);
        branch = made.get();
      }
      owner = branch;
    }
    const auto add = is_parameter ? &Branch::register_parameter : &Branch::register_buffer;
    ((owner == nullptr ? static_cast<Module*>(this) : owner)->*add)(name.substr(start), parts_->state[i]);
  }
}

Model::~Model() = default;

const std::vector<std::string>& Model::input_names() const { return parts_->network.input_names(); }

const std::vector<std::string>& Model::output_names() const { return parts_->network.output_names(); }

Tensors Model::forward(const Tensors& inputs) const {
  return parts_->network.run(inputs, parts_->state, is_training());
}

Tensors Model::forward(const NamedTensors& inputs) const { return forward(parts_->network.in_order(inputs)); }

void Model::save(const std::filesystem::path& path) const { parts_->network.save(path, parts_->state); }

Model load(const std::filesystem::path& path, const LoadOptions& options) { return {path, options}; }

}  // namespace warmfuse::onnx
