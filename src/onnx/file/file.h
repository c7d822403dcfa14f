#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "onnx/graph.h"
#include "support/function_ref.h"

// Reading and writing ONNX files. A build without the libraries has absent.cpp in place of the files that use them.
namespace warmfuse::onnx {

/// Protobuf's limit on a message.
inline constexpr std::int64_t most_file_bytes = (std::int64_t{1} << 31) - 1;
/// With a function's nodes counted for each call.
inline constexpr std::int64_t most_nodes = 1'000'000;
/// Of graphs and calls inside each other.
inline constexpr int most_nesting = 24;

/// A file's messages, without the elements of its weights.
struct Skeleton;

/// Calls of the model's own functions are replaced by their bodies, and Constant nodes by stored tensors.
Contents read_file(const std::filesystem::path& path, std::shared_ptr<Skeleton>& skeleton);
/// Says which of the stored tensors `write_file` will be given, and in which order. The skeleton keeps the others.
void settle(Skeleton& skeleton, const std::vector<Slot>& weights);
void write_file(const std::filesystem::path& path, const Skeleton& skeleton, const Tensors& weights);

/// The operator set of the files that are written from nothing.
inline constexpr int written_opset = 18;
/// A stored tensor that has no name becomes a Constant node. Each output of a graph must be a node's.
void write_file(const std::filesystem::path& path, const Contents& contents);

/// Turns whatever goes wrong in `body` into an Error that opens with `op` and the path.
void about_file(std::string_view op, const std::filesystem::path& path, FunctionRef<void()> body);

}  // namespace warmfuse::onnx
