#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "warmfuse/optim.h"

// The names and the text in an optimizer's state dict.
namespace warmfuse::optim {

inline constexpr std::string_view rule_entry = "rule";
/// Within a group.
inline constexpr std::string_view keys_prefix = "keys.";
/// Within a parameter's state, which may have keys too.
inline constexpr std::string_view own_prefix = "own.";

/// Whether an entry of a parameter's state is one that its optimizer need not have yet in order to load it.
inline bool is_loose(std::string_view entry) { return entry.starts_with(own_prefix) || entry.starts_with(keys_prefix); }

/// Bytes on the CPU.
Tensor text_tensor(std::string_view text);
/// Throws, with `name`, unless it is such a tensor.
std::string tensor_text(std::string_view name, const Tensor& tensor);

/// The parts of a name such as "state.3.exp_avg".
struct NumberedName {
  std::size_t number;
  std::string rest;
};
std::optional<NumberedName> numbered(std::string_view name, std::string_view prefix);

/// A state dict taken apart, under names such as "lr" and "exp_avg".
struct SortedState {
  explicit SortedState(const Optimizer& optimizer);
  /// The state dict again.
  NamedTensors flat() const;

  struct Member {
    Tensor parameter;
    NamedTensors state;
  };
  struct Group {
    NamedTensors options;  ///< With its keys.
    std::vector<Member> members;
  };

  Tensor rule;
  std::vector<Group> groups;
};

}  // namespace warmfuse::optim
