#include <gtest/gtest.h>

#include <cstring>

#include "child_process.h"
#include "process_memory.h"
#include "temporary_folder.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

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

TEST_F(Safetensors, ATensorThatIsReadInPiecesComesBackWhole) {
  const Tensor large = arange(700'001);  // 5.3 MiB.
  save_safetensors(path, {.tensors = {{"before", arange(3)}, {"large", large}}});
  EXPECT_TRUE(equal(load_safetensors(path).at("large"), large));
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

TEST_F(Safetensors, OtherDTypesAreWidenedExactly) {
  struct Case {
    std::string code;
    std::string bytes;
    DType dtype;
    std::vector<double> values;
  };
  using enum DType;
  for (const auto& [code, bytes, dtype, values] :
       std::vector<Case>{{"I8", "\x80\x7f", Int32, {-128, 127}},
                         {"I16", "\x00\x80\xff\x7f"s, Int32, {-32768, 32767}},
                         {"U16", "\x01\x00\xff\xff"s, Int32, {1, 65535}},
                         {"U32", "\x01\0\0\0\xff\xff\xff\xff"s, Int64, {1, 4294967295}},
                         {"U64", "\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x40"s, Int64, {1, 0x1p62}},
                         {"F8_E4M3", "\x01\xfe", BFloat16, {0x1p-9, -448}},
                         {"F8_E5M2", "\x01\xfc", BFloat16, {0x1p-16, -test::inf}},
                         {"F8_E8M0", "\x00\xfe"s, BFloat16, {0x1p-127, 0x1p127}}}) {
    write_bytes(path, file_bytes(R"({"t":{"shape":[2],"dtype":")" + code + R"(","data_offsets":[0,)" +
                                     std::to_string(bytes.size()) + "]}}",
                                 bytes));
    const Tensor loaded = load_safetensors(path).at("t");
    EXPECT_EQ(loaded.dtype(), dtype) << code;
    EXPECT_EQ(loaded.to_vector<double>(), values) << code;
  }
  expect_refused(file_bytes(R"({"t":{"dtype":"U64","shape":[],"data_offsets":[0,8]}})", "\0\0\0\0\0\0\0\x80"s),
                 "tensor 't' holds 9223372036854775808, which does not fit in i64");
}

TEST_F(Safetensors, AnIndexLoadsItsShards) {
  save_safetensors(folder / "one", {.tensors = {{"a", tensor({1})}, {"c", tensor({0})}}, .metadata = {{"k", "v"}}});
  save_safetensors(folder / "two", {.tensors = {{"b", tensor({2})}, {"c", tensor({3})}}});
  const std::string index = R"({"metadata": {"total_size": 12}, "weight_map": {"a": "one", "b": "two", "c": "two"}})";
  // In the hub's cache, each file is a link into another folder.
  fs::create_symlink("blobs/index", path);
  for (const std::string& text : {index, "\xef\xbb\xbf\r\n" + index + "\r\n"}) {
    write_bytes(folder / "blobs/index", text);
    const TensorFile loaded = load_safetensors(path);
    EXPECT_EQ(loaded.tensors.size(), 3U);
    expect_values(cat({loaded.at("a"), loaded.at("b"), loaded.at("c")}), {1, 2, 3});
    EXPECT_EQ(loaded.metadata, (std::map{std::pair{"k"s, "v"s}, {"total_size", "12"}}));
  }
}

TEST_F(Safetensors, AFaultyIndexIsAnErrorThatGivesTheCause) {
  for (const char* shard : {"one", "two"}) save_safetensors(folder / shard, {.tensors = {{"a", tensor({1})}}});
  write_bytes(folder / "pointer", "version https://git-lfs.github.com/spec/v1\n");
  for (const auto& [map, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"({"a":"absent"})", "shard absent: No such file"},
           {R"({"a":"pointer"})", "shard pointer: not a safetensors file: it is a Git LFS pointer"},
           {R"({"a":"tensors.safetensors"})", "shard tensors.safetensors: not a safetensors file"},
           {R"({"a":"one","b":"one"})", "shard one lacks tensor 'b'"},
           {R"({"b":"one","c":"two"})", "shard two: tensor 'a' is in another shard too"},
           {R"({"a":"one","a":"two"})", "the index lists tensor 'a' twice"},
           {R"({"a":"../one"})", "the shard '../one' is not a file in the folder"},
           {R"({"a":")" + (folder / "one").string() + "\"}", "the shard '/"},
           {R"({"a":1})", "the index gives tensor 'a' no file name"},
           {R"(["one"])", "weight_map must map tensors to files"},
           {R"({"a":"one")", "it starts as an index of shards does, but is cut short"}}) {
    expect_refused(R"({"weight_map":)" + map + "}", cause);
  }
  expect_refused(R"({"model_type":"llama"})", "not a safetensors file, nor an index of shards");
}

TEST_F(Safetensors, WhatPassesForWeightsIsNamed) {
  for (const auto& [bytes, what] : std::vector<std::pair<std::string, std::string>>{
           {"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "a Git LFS pointer"},
           {"PK\x03\x04\0\0\x08\x08\0\0"s, "a zip archive"},
           {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9", "a pickle"},
           {"\n<!DOCTYPE html>", "an HTML or XML page"},
           {"\x1f\x8b\x08\0\0\0\0\0\0\x03"s, "compressed with gzip"},
           {"GGUF\x03\0\0\0"s, "a GGUF file"},
           {"\xff\xfe{\0\"\0w\0"s, "text in UTF-16"}}) {
    expect_refused(bytes, "not a safetensors file: it is " + what);
  }
  // The length of a header can start as any of those does.
  for (const std::size_t length : {0x3c, 0x280, 0x8b1f, 0xfeff}) {
    write_bytes(path, file_bytes("{}" + std::string(length - 2, ' '), ""));
    EXPECT_TRUE(load_safetensors(path).tensors.empty());
  }
}

TEST_F(Safetensors, LoadedWeightsAreHeldOnceOnCpu) {
  nn::Sequential model;
  for (int i = 0; i < 8; ++i) model.emplace_back<nn::Linear>(1024, 2048, false);
  constexpr std::int64_t bytes = 64 << 20;
  save_safetensors(path, {.tensors = model.state_dict()});
  clear_core_cache();
  const std::int64_t before = resident_bytes();
  model.load_state_dict(load_safetensors(path).tensors);
  if (!is_sanitized) {
    EXPECT_LT(resident_bytes() - before, bytes / 2);
  }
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
  expect_refused(with("C64", "[2]", "[0,4]"), "tensor 't' has the unsupported dtype C64; warmfuse reads BOOL, U8, I32");
  for (const char* shape : {"4", "[-4]", "[4.0]", "[[4]]", "[9223372036854775808]"}) {
    expect_refused(with("U8", shape, "[0,4]"), "the shape of tensor 't' must be");
  }
  expect_refused(with("U8", "[1,1,1,1,1,1,1,1,4]", "[0,4]"), "tensor 't' has 9 dimensions");
  expect_refused(with("U8", "[0,4294967296,4294967296]", "[0,0]"), "tensor 't' is too large");
  expect_refused(with("U8", "[4]", "[0]"), "tensor 't' has 1 data_offsets");
  expect_refused(with("U8", "[4]", "[4,0]"), "tensor 't' is U8[4], which takes 4 bytes");
  expect_refused(with("F32", "[4]", "[0,4]"), "tensor 't' is F32[4], which takes 16 bytes");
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
  expect_sparse_file_refused(R"({"weight_map":)", 100'000'000, "as an index of shards it has 100000014 bytes");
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

TEST_F(Safetensors, AFileKeepsItsPermissions) {
  write_bytes(path, "old");
  for (const fs::perms permissions : {fs::perms{0600}, fs::perms{0666}}) {
    fs::permissions(path, permissions);
    save_safetensors(path, {});
    EXPECT_EQ(fs::status(path).permissions(), permissions);
  }
}

TEST_F(Safetensors, ASaveGoesThroughLinksToTheirTarget) {
  fs::create_directory(folder / "store");
  fs::create_symlink("store/latest", path);
  fs::create_symlink("real", folder / "store/latest");
  for (const char* version : {"made", "replaced"}) {
    save_safetensors(path, {.metadata = {{"version", version}}});
    EXPECT_TRUE(is_symlink(path) && is_symlink(folder / "store/latest"));
    EXPECT_EQ(load_safetensors(folder / "store/real").metadata.at("version"), version);
  }
  fs::create_symlink("loop", folder / "loop");
  expect_error([&] { save_safetensors(folder / "loop", {}); }, "Too many levels of symbolic links");
}

TEST_F(Safetensors, AFileMayHaveTheLongestName) {
  save_safetensors(folder / std::string(255, 'n'), {});
  EXPECT_EQ(files_in(folder.path()), std::vector{folder / std::string(255, 'n')});
}

}  // namespace
}  // namespace warmfuse
