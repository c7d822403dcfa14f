#include "onnx/network.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "onnx/operator.h"
#include "onnx/prepare.h"
#include "runtime/record/record.h"
#include "runtime/tensor/tensor_impl.h"
#include "support/text.h"

namespace warmfuse::onnx {
namespace {

/// Hands out dotted names of which none is another, or the start of another.
class PathNamer {
 public:
  std::string path_for(std::string_view name) {
    std::string path;
    for (int depth = 1; true; ++depth) {
      const std::size_t dot = depth < most_depth ? name.find('.') : std::string_view::npos;
      const bool is_leaf = dot == std::string_view::npos;
      std::string part = printable(name.substr(0, dot));
      std::ranges::replace(part, '.', '_');
      path += part.empty() ? "_" : part;
      for (const std::size_t length = path.size(); !take(path, is_leaf);)
        path = fmt::format("{}_{}", path.substr(0, length), ++renamed_);
      if (is_leaf) return path;
      path += '.';
      name.remove_prefix(dot + 1);
    }
  }

 private:
  static constexpr int most_depth = 32;

  bool take(const std::string& path, bool is_leaf) {
    const auto [entry, is_new] = is_leaf_.try_emplace(path, is_leaf);
    return is_new || (!is_leaf && !entry->second);
  }

  std::unordered_map<std::string, bool> is_leaf_;
  int renamed_ = 0;
};

/// A size that the file fixes may also be among its constants, where another size would give a wrong result.
void check_input(const Port& port, const Tensor& given) {
  if (!given.defined()) fail("onnx: the input '{}' is undefined", excerpt(port.name));
  const DType dtype = given.dtype();
  if (port.dtype && dtype != *port.dtype && !(is_floating(dtype) && is_floating(*port.dtype)))
    fail("onnx: the input '{}' is {}, and must be {}", excerpt(port.name), dtype, *port.dtype);
  const auto fits = [](std::int64_t declared, std::int64_t size) { return declared < 0 || declared == size; };
  if (port.shape && !std::ranges::equal(*port.shape, given.shape(), fits))
    fail("onnx: the input '{}' is {}, and the file declares {} (-1 is any size)", excerpt(port.name), given.shape(),
         *port.shape);
}

/// The caller may write to an output, which must change no constant, weight, input or other output.
Tensors unshared(const Values& results, const Tensors& inputs, const Tensors& state) {
  std::unordered_set<const void*> storages;
  const auto is_first = [&](const Tensor& tensor) { return storages.insert(tensor.impl()->storage.get()).second; };
  std::ranges::for_each(inputs, is_first);
  std::ranges::for_each(state, is_first);
  Tensors outputs;
  for (const Value& result : results) {
    if (result.is_sequence()) fail("onnx: the output {} is a sequence, and must be a tensor", outputs.size());
    const Tensor output = result.tensor();
    outputs.push_back(output.impl()->storage->is_pending() && is_first(output) ? output : clone(output));
  }
  return outputs;
}

}  // namespace

Network::Network(const std::filesystem::path& path, const LoadOptions& options, Tensors& state) {
  about_file("onnx::load", path, [&] {
    const Device device = default_device();
    const DeviceScope on_host(Device::cpu());
    std::shared_ptr<Skeleton> skeleton;
    Contents contents = read_file(path, skeleton);
    const std::vector<Role> roles = assign_roles(contents, options);
    constants_.resize(contents.slots);
    PathNamer namer;
    for (std::size_t i = 0; i < roles.size(); ++i) {
      const Stored& stored = contents.stored[i];
      if (roles[i] == Role::Constant) {
        constants_[stored.slot] =
            stored.value.known() != nullptr ? stored.value : Value::constant(stored.value.tensor());
        if (constants_[stored.slot].known() == nullptr) large_slots_.push_back(stored.slot);
        continue;
      }
      members_.push_back({.name = namer.path_for(stored.name), .is_parameter = roles[i] == Role::Parameter});
      member_slots_.push_back(stored.slot);
      state.push_back(stored.value.tensor().to(device));
    }
    settle(*skeleton, member_slots_);
    skeleton_ = std::move(skeleton);
    graph_ = std::move(contents.graph);
    join_softmaxes(graph_, constants_);
    plan_lifetimes(graph_);
  });
  for (const Port& port : graph_.inputs) input_names_.push_back(port.name);
  for (const Port& port : graph_.outputs) output_names_.push_back(port.name);
}

void Network::check_state(const Tensors& state) const {
  if (state.size() != members_.size()) fail("onnx: the model has {} weights, not {}", members_.size(), state.size());
  for (std::size_t i = 0; i < state.size(); ++i) {
    if (!state[i].defined()) fail("onnx: the weight '{}' is undefined", members_[i].name);
  }
}

Tensors Network::in_order(const NamedTensors& named) const {
  for (const auto& [name, tensor] : named) {
    if (std::ranges::count(input_names_, name) == 0)
      fail("onnx: the model has no input '{}', only {}", excerpt(name), fmt::to_string(fmt::join(input_names_, ", ")));
  }
  Tensors inputs;
  for (const std::string& name : input_names_) {
    const auto times = std::ranges::count(named, name, &NamedTensors::value_type::first);
    if (times != 1) fail("onnx: the input '{}' is {}", name, times == 0 ? "missing" : "given twice");
    inputs.push_back(std::ranges::find(named, name, &NamedTensors::value_type::first)->second);
  }
  return inputs;
}

Tensors Network::run(const Tensors& inputs, const Tensors& state, bool training) const {
  check_state(state);
  if (inputs.size() != input_names_.size()) {
    fail("onnx: the model takes {} inputs ({}), and got {}", input_names_.size(),
         fmt::to_string(fmt::join(input_names_, ", ")), inputs.size());
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) check_input(graph_.inputs[i], inputs[i]);
  const Device device = !state.empty() ? state[0].device() : !inputs.empty() ? inputs[0].device() : default_device();
  const DeviceScope beside_weights(device);
  // One recording, so that the graph fuses outside a compiled function too.
  return runtime::record([&] {
    Run call{.slots = constants_, .training = training};
    for (const Slot slot : large_slots_) call.slots[slot] = call.slots[slot].tensor().to(device);
    for (std::size_t i = 0; i < state.size(); ++i) call.slots[member_slots_[i]] = state[i];
    return unshared(call(graph_, Values(inputs.begin(), inputs.end())), inputs, state);
  });
}

void Network::save(const std::filesystem::path& path, const Tensors& state) const {
  check_state(state);
  about_file("onnx::save", path, [&] { write_file(path, *skeleton_, state); });
}

}  // namespace warmfuse::onnx
