// From bytes to messages, and from those to tensors.

#include <fcntl.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <exception>

#include "onnx/file/proto.h"
#include "runtime/ops/common.h"
#include "support/file.h"
#include "support/text.h"

namespace warmfuse::onnx {
namespace {

/// Stops when the messages outgrow the file: one of two bytes may take hundreds in memory.
class MeteredStream : public google::protobuf::io::CopyingInputStream {
 public:
  MeteredStream(const File& file, std::int64_t size, const google::protobuf::Arena& arena)
      : file_(file), size_(size), arena_(arena) {}

  int Read(void* buffer, int most) override {
    constexpr std::int64_t allowance = std::int64_t{256} << 20;
    constexpr std::int64_t growth = 8;  // A byte of a packed list may be an int64.
    const std::int64_t count = std::min<std::int64_t>(most, size_ - offset_);
    try {
      if (static_cast<std::int64_t>(arena_.SpaceAllocated()) > allowance + (growth * offset_))
        fail("its messages take over {} MiB and {} times their size in memory", allowance >> 20, growth);
      file_.read(offset_, {static_cast<std::byte*>(buffer), static_cast<std::size_t>(count)});
    } catch (...) {
      failure = std::current_exception();
      return -1;
    }
    offset_ += count;
    return static_cast<int>(count);
  }

  std::exception_ptr failure;

 private:
  const File& file_;
  std::int64_t size_;
  const google::protobuf::Arena& arena_;
  std::int64_t offset_ = 0;
};

/// The low bytes of each of `numbers`, which is how a list holds a narrower dtype.
template <class List>
Tensor tensor_of_list(const List& numbers, const Shape& shape, DType dtype) {
  if (numbers.size() != shape.numel()) fail("it is {}{}, and has {} elements", dtype, shape, numbers.size());
  const std::int64_t width = size_of(dtype);
  std::vector<std::byte> bytes(numbers.size() * width);
  for (int i = 0; i < numbers.size(); ++i) std::memcpy(&bytes[i * width], &numbers.Get(i), width);
  return from_bytes(bytes, shape, dtype);
}

std::int64_t count_in(const pb::StringStringEntryProto& entry) {
  const std::string& text = entry.value();
  std::int64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size() || count < 0)
    fail("the {} of its external data is '{}'", entry.key(), excerpt(text));
  return count;
}

Tensor elements_in(const pb::TensorProto& message, ModelFolder& folder) {
  const DType dtype = dtype_of_code(message.data_type()).value();
  if (message.dims_size() > max_rank) fail("it has {} dimensions, and the most is {}", message.dims_size(), max_rank);
  const Shape shape(std::span(message.dims().data(), message.dims_size()));
  ops::check_shape("its shape", shape);
  const std::int64_t bytes = shape.numel() * size_of(dtype);
  const auto check_length = [&](std::int64_t length) {
    if (length != bytes) fail("it is {}{}, which takes {} bytes, and has {}", dtype, shape, bytes, length);
  };
  if (message.data_location() == pb::TensorProto::EXTERNAL) {
    std::string location;
    std::int64_t offset = 0;
    for (const pb::StringStringEntryProto& entry : message.external_data()) {
      if (entry.key() == "location") location = entry.value();
      if (entry.key() == "offset") offset = count_in(entry);
      if (entry.key() == "length") check_length(count_in(entry));
    }
    return from_bytes(folder.read(location, offset, bytes), shape, dtype);
  }
  if (message.has_raw_data()) {
    check_length(std::ssize(message.raw_data()));
    return from_bytes(std::as_bytes(std::span(message.raw_data())), shape, dtype);
  }
  switch (dtype) {
    case DType::Float32: return tensor_of_list(message.float_data(), shape, dtype);
    case DType::Float64: return tensor_of_list(message.double_data(), shape, dtype);
    case DType::Int64: return tensor_of_list(message.int64_data(), shape, dtype);
    default: return tensor_of_list(message.int32_data(), shape, dtype);
  }
}

}  // namespace

void parse_file(const std::filesystem::path& path, Skeleton& skeleton) {
  const File file(path, O_RDONLY | O_NONBLOCK);  // A pipe would block.
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode)) fail("it is not a regular file");
  if (status.st_size > most_file_bytes)
    fail("it has {} bytes, and an ONNX file has less than 2 GiB; larger weights are external data", status.st_size);
  skeleton.source = absolute(path);
  MeteredStream source(file, status.st_size, skeleton.arena);
  constexpr int block_bytes = 1 << 16;
  google::protobuf::io::CopyingInputStreamAdaptor stream(&source, block_bytes);
  const bool is_parsed = skeleton.model->ParseFromZeroCopyStream(&stream);
  if (source.failure) std::rethrow_exception(source.failure);
  if (is_parsed && skeleton.model->has_graph()) return;

  constexpr std::string_view pointer = "version https://git-lfs";
  std::string start(std::min<std::size_t>(pointer.size(), status.st_size), ' ');
  file.read(0, std::as_writable_bytes(std::span(start)));
  if (start.empty()) fail("it is empty");
  if (start == pointer) fail("it is a Git LFS pointer; fetch the model with `git lfs pull`");
  fail("it is no ONNX model, or is damaged, cut short or nested too deeply");
}

Tensor tensor_in(const pb::TensorProto& message, ModelFolder& folder) {
  try {
    return elements_in(message, folder);
  } catch (const Error& error) {
    fail("the tensor '{}': {}", excerpt(message.name()), error.what());
  }
}

std::vector<std::string> fields_numbered(const google::protobuf::MessageLite& message, int number) {
  google::protobuf::UnknownFieldSet fields;
  if (!fields.ParseFromString(message.SerializeAsString())) fail("it is damaged");
  std::vector<std::string> found;
  for (int i = 0; i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField& field = fields.field(i);
    if (field.number() == number && field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED)
      found.emplace_back(field.length_delimited());
  }
  return found;
}

}  // namespace warmfuse::onnx
