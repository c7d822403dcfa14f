#pragma once

#include <onnx/onnx_pb.h>

#include <set>
#include <string>
#include <unordered_map>

#include "onnx/file/file.h"
#include "onnx/file/folder.h"

// What the files that use protobuf share. Its headers are slow to compile, so no other file includes this one.
namespace warmfuse::onnx {

namespace pb = ::ONNX_NAMESPACE;

struct Skeleton {
  google::protobuf::Arena arena;
  pb::ModelProto* model = google::protobuf::Arena::CreateMessage<pb::ModelProto>(&arena);
  /// The model's file as it was named, but absolute, and the real paths of its external data.
  std::filesystem::path source;
  std::set<std::filesystem::path> source_data;
  /// Until it is settled: the message of each initializer, and what has been read of each message.
  std::unordered_map<Slot, pb::TensorProto*> initializers;
  std::unordered_map<pb::TensorProto*, Tensor> tensors;
};

/// Empties `message`, to be filled with the weight of that number when the skeleton is written.
void leave_for_weight(pb::TensorProto& message, std::size_t number);

/// Fills the skeleton's model with all that the file has.
void parse_file(const std::filesystem::path& path, Skeleton& skeleton);

/// Its dtype must be one of warmfuse's.
Tensor tensor_in(const pb::TensorProto& message, ModelFolder& folder);

/// The text or message in each field `number` of `message`, even if that field is newer than the library.
std::vector<std::string> fields_numbered(const google::protobuf::MessageLite& message, int number);

}  // namespace warmfuse::onnx
