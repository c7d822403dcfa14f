#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/io/intake.h"
#include "runtime/optim/state_dict.h"

// An optimizer knows its state by position, and a checkpoint by the names of the parameters.
namespace warmfuse::checkpoints {

inline constexpr std::string_view model_prefix = "model.";
inline constexpr std::string_view unnamed_prefix = "unnamed.";
inline constexpr std::string_view optimizer_prefix = "optimizer.";

/// The tensors of a file, by name.
using Saved = std::map<std::string, const Stored*>;

/// The tensors that a checkpoint is about, under their names in the file: the model's, and then the parameters that
/// only the optimizer has.
NamedTensors named_tensors(const nn::Module& model, const optim::Optimizer* optimizer);

/// Adds the optimizer's state to `parts`. All ranks of the `groups` must call it.
void add_optimizer(Parts& parts, const NamedTensors& tensors, const optim::Optimizer& optimizer, const Groups& groups);

/// The optimizer's state dict, from the tensors that start with `optimizer_prefix` in a file of that format. It may
/// have stand-ins.
NamedTensors state_by_name(Saved saved, const NamedTensors& tensors, const optim::Optimizer& optimizer, Intake& intake);
NamedTensors state_by_position(const Saved& saved, const optim::Optimizer& optimizer, Intake& intake);

}  // namespace warmfuse::checkpoints
