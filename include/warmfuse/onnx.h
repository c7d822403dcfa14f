#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "warmfuse/nn/module.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Models from other frameworks, and models for other runtimes. In a build without ONNX, reading and writing throw.
namespace warmfuse::onnx {

class Model;

/// The options of `load`.
struct LoadOptions {
  /// Float initializers that are to be parameters although they look like constants, such as a learnt temperature.
  std::vector<std::string> also_train = {};
};

/// Reads an ONNX file. It throws if the file is damaged, or needs what warmfuse lacks, and then names all of that.
/// External data must lie in the model's own folder.
Model load(const std::filesystem::path& path, const LoadOptions& options = {});

/// The graph of an ONNX file, as a module. Its weights are parameters, under the names that they have in the file.
/// It starts in training, where it computes what the file says. `eval` turns off any dropout, and makes batch norms
/// use their running statistics.
class Model : public nn::ModuleOf<Model> {
 public:
  ~Model() override;

  /// The names of the inputs, in order.
  const std::vector<std::string>& input_names() const;
  /// The same for the outputs.
  const std::vector<std::string>& output_names() const;

  /// All outputs, from all inputs in order or by name. A dimension that the file leaves open may have any size.
  Tensors forward(const Tensors& inputs) const;
  Tensors forward(const NamedTensors& inputs) const;
  template <std::same_as<Tensor>... More>
  Tensors forward(const Tensor& first, const More&... more) const {
    return forward(Tensors{first, more...});
  }

  /// Writes the graph that was loaded, with the present weights. If the file had external data, or would pass 2 GiB,
  /// the weights go beside it, under its name with ".data" added.
  void save(const std::filesystem::path& path) const;

 private:
  friend Model load(const std::filesystem::path& path, const LoadOptions& options);
  Model(const std::filesystem::path& path, const LoadOptions& options);

  struct Parts;
  std::unique_ptr<Parts> parts_;
};

/// The options of `export_function`.
struct ExportOptions {
  /// For the first inputs. The others are "input_0", "input_1" and so on.
  std::vector<std::string> input_names = {};
  /// For the first outputs. The others are "output_0" and so on.
  std::vector<std::string> output_names = {};
  /// Names for the tensors that the function reaches by itself, such as a module's `named_parameters()`.
  NamedTensors state = {};
};

/// Records `function` for arguments with the dtypes and shapes of `examples`, and writes that as an ONNX file. It may
/// not read a value, draw random numbers or change a tensor, so call `eval` on its modules first.
void export_function(const std::filesystem::path& path, const std::function<Tensors(const Tensors&)>& function,
                     const Tensors& examples, const ExportOptions& options = {});

}  // namespace warmfuse::onnx

#pragma GCC visibility pop
