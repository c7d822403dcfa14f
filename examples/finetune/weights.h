#pragma once

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>

#include "config.h"
#include "fields.h"

// A model's tensors, under the names that transformers gives them.
namespace examples {

/// The tensors of a folder, which a model takes one by one.
class WeightFile {
 public:
  /// Its tensors are converted to `dtype` as they are taken.
  WeightFile(const std::filesystem::path& folder, wf::DType dtype)
      : path_(folder / "model.safetensors"), dtype_(dtype) {
    if (!exists(path_)) path_ += ".index.json";
    if (!exists(path_)) {
      fail(
          "{} has neither model.safetensors nor model.safetensors.index.json{}", folder.string(),
          exists(folder / "pytorch_model.bin") ? "; convert pytorch_model.bin with transformers' save_pretrained" : "");
    }
    for (auto& [name, tensor] : wf::load_safetensors(path_).tensors) tensors_.emplace(name, std::move(tensor));
  }

  bool has(const std::string& name) const { return tensors_.contains(stored_name(name)); }

  wf::Tensor take(const std::string& name, const wf::Shape& shape) {
    if (!has(name)) fail("{} lacks the tensor {}", path_.string(), name);
    const wf::Tensor tensor = tensors_.extract(stored_name(name)).mapped();
    if (tensor.shape() != shape) {
      fail("{}: {} is {}, but config.json asks for {}", path_.string(), name, wf::to_string(tensor.shape()),
           wf::to_string(shape));
    }
    if (!wf::is_floating(tensor.dtype())) fail("{}: {} is quantized, which is not supported", path_.string(), name);
    return tensor.to(dtype_);
  }

  /// Throws if a tensor is left, as the model would then be another than the folder's.
  void finish() const {
    for (const auto& [name, tensor] : tensors_) {
      // Old versions of transformers saved their masks and tables too.
      if (name.ends_with(".attn.bias") || name.ends_with(".masked_bias") || name.ends_with(".inv_freq")) continue;
      fail("{} has the tensor {:.200}, which is no part of the language model in config.json", path_.string(), name);
    }
  }

 private:
  /// A model that was saved without its head has no "transformer." or "model." before its names.
  std::string stored_name(const std::string& name) const {
    return tensors_.contains(name) ? name : name.substr(name.find('.') + 1);
  }

  std::filesystem::path path_;
  wf::DType dtype_;
  std::map<std::string, wf::Tensor> tensors_;
};

/// A linear layer, perhaps with a low-rank adapter (LoRA) beside it.
struct Projection {
  /// The adapter's alpha is twice its rank.
  static constexpr double adapter_scale = 2;

  wf::Tensor operator()(const wf::Tensor& x) const {
    const wf::Tensor y = wf::linear(x, matrix(), bias);
    return down.defined() ? y + wf::linear(wf::linear(x, down) * adapter_scale, up) : y;
  }

  /// As [out, in].
  wf::Tensor matrix() const { return is_transposed ? weight.t() : weight; }

  /// `up` starts at zero, so that the layer still computes what it did.
  void add_adapter(std::int64_t rank) {
    const wf::Shape shape = matrix().shape();
    const double bound = 1 / std::sqrt(static_cast<double>(shape[1]));
    down = wf::zeros({rank, shape[1]}).uniform_(-bound, bound);
    up = wf::zeros({shape[0], rank});
  }
  /// The weight that does the adapter's work too.
  wf::Tensor merged() const {
    const wf::Tensor change = wf::matmul(up * adapter_scale, down);
    return weight + (is_transposed ? change.t() : change);
  }

  /// GPT-2 keeps its weights as [in, out].
  bool is_transposed = false;
  wf::Tensor weight;
  wf::Tensor bias;
  wf::Tensor down;
  wf::Tensor up;
};

}  // namespace examples
