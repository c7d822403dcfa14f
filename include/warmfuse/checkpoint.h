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
/// Given an index, such as model.safetensors.index.json, it reads all the shards that this lists. A checkpoint's
/// folder stands for its index.
TensorFile load_safetensors(const std::filesystem::path& path);

/// Overwrites the model's tensors with those of the same names in a safetensors file or an index, a few at a time. Each
/// rank reads only its own part, and every rank that holds one must call it. A tied weight needs only one of its names.
/// If the file does not fit, this throws and changes nothing. Unless `strict`, names may be missing or unknown.
nn::IncompatibleKeys load_weights(const std::filesystem::path& path, nn::Module& model, bool strict = true);

/// Writes a safetensors file atomically: after an error, a crash or a power cut, `path` holds either the old file
/// or the whole new one. A symbolic link is followed. Names must be distinct, and names and metadata must be UTF-8.
void save_safetensors(const std::filesystem::path& path, const TensorFile& file);

/// Saves the model, the optimizer and the random generator, atomically. `metadata` is for the caller's own state, such
/// as the step; keys that start with "warmfuse." are reserved.
///
/// A checkpoint holds whole tensors. Every rank over which the model is sharded or pipelined must call this, and they
/// return once it is written. Of ranks that each have a whole copy, one is enough.
///
/// It is one safetensors file, unless `path` is a folder or ends in a slash: each rank then writes a shard in there.
/// Several ranks that save 1 GiB or more make a folder too, if `path` is new and does not end in ".safetensors".
void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata = {});
/// The same, with the state of a scaler.
void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const std::map<std::string, std::string>& metadata, const GradScaler& scaler);

/// As `save_checkpoint`, but returns once this rank has copied its part, which another thread then writes. If that
/// fails, `wait_for_checkpoint` throws. The next save or load calls that first, and so does the exit of the process.
void save_checkpoint_in_background(const std::filesystem::path& path, const nn::Module& model,
                                   const optim::Optimizer& optimizer,
                                   const std::map<std::string, std::string>& metadata = {});
/// The same, with the state of a scaler.
void save_checkpoint_in_background(const std::filesystem::path& path, const nn::Module& model,
                                   const optim::Optimizer& optimizer,
                                   const std::map<std::string, std::string>& metadata, const GradScaler& scaler);
/// Returns once the save in the background, if there is one, is on the disk. Throws, once, if it has failed.
void wait_for_checkpoint();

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
