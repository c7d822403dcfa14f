// Stands in for the files that need the onnx and protobuf libraries.

#include "onnx/file/file.h"
#include "support/error.h"

namespace warmfuse::onnx {
namespace {

[[noreturn]] void refuse_without_onnx() {
  fail("this build of warmfuse has no ONNX; install libonnx-dev and libprotobuf-dev, and build it again");
}

}  // namespace

Contents read_file(const std::filesystem::path& /*path*/, std::shared_ptr<Skeleton>& /*skeleton*/) {
  refuse_without_onnx();
}

void settle(Skeleton& /*skeleton*/, const std::vector<Slot>& /*weights*/) { refuse_without_onnx(); }

void write_file(const std::filesystem::path& /*path*/, const Skeleton& /*skeleton*/, const Tensors& /*weights*/) {
  refuse_without_onnx();
}

void write_file(const std::filesystem::path& /*path*/, const Contents& /*contents*/) { refuse_without_onnx(); }

}  // namespace warmfuse::onnx
