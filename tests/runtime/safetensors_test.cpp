#include <gtest/gtest.h>

#include <cstring>

#include "child_process.h"
#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/checkpoint.h"

namespace warmfuse {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using test::expect_error;
using test::expect_values;

std::string file_bytes(std::string_view header, std::string_view data) {
  std::string bytes(8, '\0');
  const std::uint64_t length = header.size();
  std::memcpy(bytes.data(), &length, sizeof length);
  return bytes.append(header).append(data);
}

std::string elements_of(const Tensor& tensor) {
  std::string bytes(tensor.numel() * size_of(tensor.dtype()), '\0');
  tensor.read(tensor.dtype(), std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

class Safetensors : public ::testing::Test {
 protected:
  void expect_refused(const std::string& bytes, const std::string& cause) const {
    write_bytes(path, bytes);
    expect_error([&] { load_safetensors(path); }, "load_safetensors: " + path.string() + ": " + cause);
  }

  TemporaryFolder folder;
  fs::path path = folder / "tensors.safetensors";
};

TEST_F(Safetensors, EveryDTypeAndShapeComesBackBitForBit) {
  const std::string bfloat16_bits = "\x80\x3f\xc1\x7f\x00\x80"s;
  const TensorFile saved = {
      .tensors = {{"bool", tensor({true, false, true})},
                  {"u8", tensor<std::uint8_t>({0, 255, 7})},
                  {"i32", tensor({-1, 2, 3, 4, 5, 6}, {2, 3})},
                  {"i64", tensor({std::numeric_limits<std::int64_t>::min()}, {})},
                  {"f16", from_bytes(std::as_bytes(std::span(bfloat16_bits)), {3}, DType::Float16)},
                  {"bf16", from_bytes(std::as_bytes(std::span(bfloat16_bits)), {3}, DType::BFloat16)},
                  {"f32", tensor({-0.0F, test::inf, test::not_a_number, 1e-45F})},
                  {"f64 \"ü\"\n", tensor({0.1})},
                  {"", tensor(std::vector<float>(), {2, 0})}},
      .metadata = {{"note", "a \"quoted\"\ttext\0"s}, {"", ""}}};
  save_safetensors(path, saved);

  const TensorFile loaded = load_safetensors(path);
  EXPECT_EQ(loaded.metadata, saved.metadata);
  EXPECT_EQ(loaded.tensors.size(), saved.tensors.size());
  for (const auto& [name, expected] : saved.tensors) {
    EXPECT_EQ(loaded.at(name).dtype(), expected.dtype()) << name;
    EXPECT_EQ(loaded.at(name).shape(), expected.shape()) << name;
    EXPECT_EQ(elements_of(loaded.at(name)), elements_of(expected)) << name;
  }
  expect_error([&] { loaded.at("absent"); }, "'absent'");
}

TEST_F(Safetensors, AFileMayHoldNothing) {
  save_safetensors(path, {});
  EXPECT_TRUE(load_safetensors(path).tensors.empty());
}

TEST_F(Safetensors, AViewIsSavedInRowMajorOrder) {
  save_safetensors(path, {.tensors = {{"t", tensor({1, 2, 3, 4, 5, 6}, {2, 3}).t()}}});
  expect_values(load_safetensors(path).at("t"), {1, 4, 2, 5, 3, 6});
}

TEST_F(Safetensors, WritesTheFormatWithEachTensorAligned) {
  save_safetensors(path, {.tensors = {{"a", tensor<std::uint8_t>({7})}, {"b", tensor({1.0F})}}});
  EXPECT_EQ(read_bytes(path), file_bytes(R"({"a":{"data_offsets":[4,5],"dtype":"U8","shape":[1]},)"
                                         R"("b":{"data_offsets":[0,4],"dtype":"F32","shape":[1]}}      )",
                                         "\x00\x00\x80\x3f\x07"s));
}

TEST_F(Safetensors, ReadsUnalignedTensorsInTheOrderOfTheirData) {
  write_bytes(path, file_bytes(R"({"a":{"dtype":"I32","shape":[],"data_offsets":[1,5]},"__metadata__":null,)"
                               R"("b":{"dtype":"BOOL","shape":[1],"data_offsets":[0,1]}})",
                               "\x01\xfe\xff\xff\xff"));
  const TensorFile loaded = load_safetensors(path);
  EXPECT_EQ(loaded.tensors.at(0).first, "b");
  expect_values(loaded.at("a"), {-2});
  expect_values(loaded.at("b"), {1});
}

TEST_F(Safetensors, AMalformedFileIsAnErrorThatGivesTheCause) {
  expect_error([&] { load_safetensors(path); }, path.string() + ": No such file");
  expect_error([&] { load_safetensors(folder.path()); }, "not a regular file");
  expect_refused("", "not a safetensors file");
  expect_refused("First Citizen: before we proceed", "not a safetensors file");
  expect_refused(file_bytes("{}", "").substr(0, 9), "the file is cut short");
  for (const std::string& header : {""s, "{"s, "[]"s, "{\"\xff\":1}"s, std::string(100'000, '[')}) {
    expect_refused(file_bytes(header, ""), "the header is not a valid JSON object");
  }
  expect_refused(file_bytes(R"({"__metadata__":{"step":1}})", ""), "__metadata__ must map strings to strings");
  expect_refused(file_bytes("{}", "xyz"), "3 stray bytes");
  expect_refused(file_bytes(R"({"t":1})", ""), "tensor 't' has no dtype");
  expect_refused(file_bytes(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},)"
                            R"("b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})",
                            "xyz"),
                 "tensor 'b' starts at byte 1");
}

TEST_F(Safetensors, AMalformedTensorIsAnErrorThatNamesIt) {
  const auto with = [](const std::string& dtype, const std::string& shape, const std::string& offsets) {
    return file_bytes(R"({"t":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}",
                      "wxyz");
  };
  expect_refused(with("F8_E4M3", "[2]", "[0,4]"),
                 "tensor 't' has the unsupported dtype F8_E4M3; warmfuse reads BOOL, U8, I32");
  for (const char* shape : {"4", "[-4]", "[4.0]", "[[4]]", "[9223372036854775808]"}) {
    expect_refused(with("U8", shape, "[0,4]"), "the shape of tensor 't' must be");
  }
  expect_refused(with("U8", "[1,1,1,1,1,1,1,1,4]", "[0,4]"), "tensor 't' has 9 dimensions");
  expect_refused(with("U8", "[0,4294967296,4294967296]", "[0,0]"), "tensor 't' is too large");
  expect_refused(with("U8", "[4]", "[0]"), "tensor 't' has 1 data_offsets");
  expect_refused(with("U8", "[4]", "[4,0]"), "tensor 't' is u8[4], which takes 4 bytes");
  expect_refused(with("F32", "[4]", "[0,4]"), "tensor 't' is f32[4], which takes 16 bytes");
  expect_refused(with("U8", "[3]", "[1,4]"), "tensor 't' starts at byte 1");
  expect_refused(with("U8", "[1000000000000]", "[0,1000000000000]"), "the file is cut short");
  expect_refused(with("BOOL", "[4]", "[0,4]"), "tensor 't' is bool");
}

TEST_F(Safetensors, AHeaderThatReadersWouldDisagreeOnIsRefused) {
  const std::string fields = R"("dtype":"U8","shape":[0],"data_offsets":[0,0])";
  expect_refused(file_bytes(R"({"t":{)" + fields + R"(},"t":{)" + fields + "}}", ""),
                 "the header has the key 't' twice");
  expect_refused(file_bytes(R"({"t":{"dtype":"F32",)" + fields + "}}", ""), "the header has the key 'dtype' twice");
  expect_refused(file_bytes(R"({"__metadata__":{"a":"1","a":"2"}})", ""), "the header has the key 'a' twice");
  expect_refused(file_bytes(R"({"t":NaN})", ""), "the header is not a valid JSON object: see its byte 6");
  expect_refused(file_bytes("{}\0{}"s, ""), "the header is not a valid JSON object");

  write_bytes(path, file_bytes(R"({"t":{"extra":[{"x":null}],)" + fields + "}}", ""));
  EXPECT_EQ(load_safetensors(path).at("t").shape(), Shape{0});
}

TEST_F(Safetensors, AnOversizedFileIsRefusedWithoutBeingHeldOnCpu) {
  // The rest of each header is not JSON, so these messages show that it was not reached.
  expect_refused(file_bytes(R"({"t":)" + std::string(100'000, '['), ""),
                 "tensor 't' is described by more than 64 values");
  expect_refused(file_bytes(R"({"t":0,)" + std::string(100'000, '?'), ""), "tensor 't' has no dtype");
  expect_refused(file_bytes(R"({"\u0000\u001b)" + std::string(100'000, 'n') + R"(":0})", ""),
                 R"(tensor '\x00\x1b)" + std::string(198, 'n') + "...' has no dtype");

  const auto expect_sparse_file_refused = [&](const std::string& start, std::uintmax_t rest, const std::string& cause) {
    write_bytes(path, start);
    fs::resize_file(path, start.size() + rest);
    expect_error([&] { load_safetensors(path); }, cause);
  };
  expect_sparse_file_refused("\x01\xe1\xf5\x05\0\0\0\0"s, 100'000'001, "100000001, and the most is 100000000");
  expect_sparse_file_refused(
      file_bytes(R"({"t":{"dtype":"U8","shape":[8000000000000],"data_offsets":[0,8000000000000]}})", ""),
      8'000'000'000'000, "its tensors take 8000000000000 bytes, and this machine has");
}

TEST_F(Safetensors, AFailedSaveKeepsTheOldFileOnCpu) {
  const Tensor one = tensor({1});
  write_bytes(path, "old");
  const auto expect_not_saved = [&](const TensorFile& file, const std::string& cause) {
    expect_error([&] { save_safetensors(path, file); }, "save_safetensors: " + path.string() + ": " + cause);
  };
  expect_not_saved({.tensors = {{"a", one}, {"a", one}}}, "two tensors are called 'a'");
  expect_not_saved({.tensors = {{"a", Tensor()}}}, "tensor 'a' is undefined");
  expect_not_saved({.tensors = {{"__metadata__", one}}}, "a tensor cannot be called");
  expect_not_saved({.metadata = {{"key", "\xff"}}}, "names and metadata must be valid UTF-8");
  EXPECT_TRUE(passes_in_child([&] {
    limit_file_size(4096);
    expect_not_saved({.tensors = {{"a", tensor(std::vector<float>(4096))}}}, "File too large");
  }));
  EXPECT_EQ(read_bytes(path), "old");
  EXPECT_EQ(files_in(folder.path()).size(), 1U);

  expect_error([&] { save_safetensors(folder / "absent" / "file", {}); }, "No such file");
  expect_error([&] { save_safetensors(folder.path(), {}); }, "not a regular file");
}

TEST_F(Safetensors, APrivateFileStaysPrivate) {
  write_bytes(path, "old");
  fs::permissions(path, fs::perms{0600});
  save_safetensors(path, {});
  EXPECT_EQ(fs::status(path).permissions(), fs::perms{0600});
}

}  // namespace
}  // namespace warmfuse
