#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "onnx/file/file.h"
#include "warmfuse/onnx.h"

namespace warmfuse::onnx {

/// A model without its parameters and buffers, which a module of C++ or of Python holds. It never changes.
class Network {
 public:
  /// A parameter or a buffer.
  struct Member {
    /// The initializer's name, changed only if it could be no path in a tree of modules.
    std::string name;
    bool is_parameter;
  };

  /// Fills `state` with the tensor of each member.
  Network(const std::filesystem::path& path, const LoadOptions& options, Tensors& state);

  Tensors run(const Tensors& inputs, const Tensors& state, bool training) const;
  void save(const std::filesystem::path& path, const Tensors& state) const;
  /// `named`, in the order of the inputs.
  Tensors in_order(const NamedTensors& named) const;

  const std::vector<Member>& members() const { return members_; }
  const std::vector<std::string>& input_names() const { return input_names_; }
  const std::vector<std::string>& output_names() const { return output_names_; }

 private:
  void check_state(const Tensors& state) const;

  Graph graph_;
  std::shared_ptr<const Skeleton> skeleton_;
  /// The table with which a run starts.
  Values constants_;
  std::vector<Member> members_;
  std::vector<Slot> member_slots_;
  /// Those of the constants that are tensors.
  std::vector<Slot> large_slots_;
  std::vector<std::string> input_names_;
  std::vector<std::string> output_names_;
};

}  // namespace warmfuse::onnx
