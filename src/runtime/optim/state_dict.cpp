#include "runtime/optim/state_dict.h"

#include <charconv>

#include "support/error.h"
#include "support/text.h"
#include "warmfuse/placement.h"

namespace warmfuse::optim {

Tensor text_tensor(std::string_view text) {
  const DeviceScope on_cpu(Device::cpu());
  return from_bytes(std::as_bytes(std::span(text)), {std::ssize(text)}, DType::UInt8);
}

std::string tensor_text(std::string_view name, const Tensor& tensor) {
  if (!tensor.defined() || tensor.dtype() != DType::UInt8)
    fail("load_state_dict: \"{}\" holds text, and must be a tensor of {}", excerpt(name), DType::UInt8);
  std::string text(tensor.numel(), '\0');
  tensor.read(DType::UInt8, std::as_writable_bytes(std::span(text)));
  return text;
}

std::optional<NumberedName> numbered(std::string_view name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return {};
  const char* const end = name.data() + name.size();
  std::size_t number = 0;
  const auto [dot, error] = std::from_chars(name.data() + prefix.size(), end, number);
  if (error != std::errc() || dot == end || *dot != '.') return {};
  return NumberedName{.number = number, .rest = {dot + 1, end}};
}

SortedState::SortedState(const Optimizer& optimizer) : groups(optimizer.group_count()) {
  std::vector<Member*> members;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (const Tensor& parameter : optimizer.parameters(i))
      groups[i].members.push_back({.parameter = parameter, .state = {}});
    for (Member& member : groups[i].members) members.push_back(&member);
  }
  for (const auto& [name, tensor] : optimizer.state_dict()) {
    if (const auto in_group = numbered(name, "param_groups.")) {
      groups[in_group->number].options.emplace_back(in_group->rest, tensor);
    } else if (const auto in_state = numbered(name, "state.")) {
      members[in_state->number]->state.emplace_back(in_state->rest, tensor);
    } else {
      rule = tensor;
    }
  }
}

NamedTensors SortedState::flat() const {
  NamedTensors state = {{std::string(rule_entry), rule}};
  std::size_t position = 0;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (const auto& [name, tensor] : groups[i].options)
      state.emplace_back(fmt::format("param_groups.{}.{}", i, name), tensor);
    for (const Member& member : groups[i].members) {
      for (const auto& [name, tensor] : member.state)
        state.emplace_back(fmt::format("state.{}.{}", position, name), tensor);
      ++position;
    }
  }
  return state;
}

}  // namespace warmfuse::optim
