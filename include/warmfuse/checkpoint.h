#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "warmfuse/grad_scaler.h"
#include "warmfuse/nn.h"
#include "warmfuse/optim.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// What a safetensors file holds.
struct TensorFile {
  /// Under distinct names.
  NamedTensors tensors = {};
  /// Text of the writer's choice.
  std::map<std::string, std::string> metadata = {};

  /// The tensor called `name`; an Error if there is none.
  const Tensor& at(std::string_view name) const;
};

/// Reads a safetensors file; the tensors come in the order of their data. Anything malformed is an Error that names
/// the file and the cause. I8, I16 and U16 load as int32, U32 and U64 as int64, and the F8 dtypes as bfloat16, all
/// exactly. A tensor has at most `max_rank` dimensions, and the header takes at most 100 MB.
/// Given an index, such as model.safetensors.index.json, it reads all the shards that this lists.
TensorFile load_safetensors(const std::filesystem::path& path);

/// Writes a safetensors file atomically: after an error, a crash or a power cut, `path` holds either the old file
/// or the whole new one. A symbolic link is followed. Names must be distinct, and names and metadata must be UTF-8.
void save_safetensors(const std::filesystem::path& path, const TensorFile& file);

/// Saves the model, the optimizer and the random generator as one safetensors file, atomically. `metadata` is for
/// the caller's own state, such as the step; keys that start with "warmfuse." are reserved.
///
/// The file holds whole tensors. Every rank over which the model is sharded or pipelined must call this, and they
/// return once it is written. Of data-parallel ranks, one is enough.
void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata = {});
/// The same, with the state of a scaler.
void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata, const GradScaler& scaler);

/// Restores what `save_checkpoint` saved, so that training continues bit for bit, and returns the caller's metadata.
/// If the file is damaged, or does not fit the model or the optimizer, this throws and changes nothing. Each rank takes
/// its own part, however the job that saved was cut. Every rank over which the model is sharded must call it.
std::map<std::string, std::string> load_checkpoint(const std::filesystem::path& path, nn::Module& model,
                                                   optim::Optimizer& optimizer);
/// The same, with a scaler. If that is enabled, the file must have its state.
std::map<std::string, std::string> load_checkpoint(const std::filesystem::path& path, nn::Module& model,
                                                   optim::Optimizer& optimizer, GradScaler& scaler);
/// Restores the model alone, as for inference or for training with a new optimizer. The generator stays as it is.
std::map<std::string, std::string> load_checkpoint(const std::filesystem::path& path, nn::Module& model);

}  // namespace warmfuse

#pragma GCC visibility pop
