#pragma once

#include <onnx/onnx_pb.h>

#include "fuzz/readers.h"

namespace warmfuse::fuzz {

namespace pb = ::ONNX_NAMESPACE;

/// Small models, with each family of operators. One has its weight in the file "data".
Inputs onnx_models();

/// Changes a field of one message, or makes a change that needs several: to a tensor's shape, or a node's operator.
std::optional<std::string> mutated_model(std::string_view input, std::mt19937& random);

/// `root`, and all the messages inside it.
std::vector<google::protobuf::Message*> messages_in(google::protobuf::Message& root);

/// Those of them that are of one type.
template <class Wanted>
std::vector<Wanted*> all_in(google::protobuf::Message& root) {
  std::vector<Wanted*> found;
  for (google::protobuf::Message* const message : messages_in(root)) {
    if (message->GetDescriptor() == Wanted::descriptor()) found.push_back(static_cast<Wanted*>(message));
  }
  return found;
}

}  // namespace warmfuse::fuzz
