// A safetensors file is the length of a JSON header, the header, and the elements of the tensors, back to back.

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "support/error.h"
#include "support/file.h"
#include "warmfuse/checkpoint.h"

namespace warmfuse {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr std::int64_t length_bytes = 8;
constexpr std::uint64_t max_header_bytes = 100'000'000;  // The format's own limit.
constexpr const char* metadata_key = "__metadata__";
constexpr std::array<std::pair<DType, std::string_view>, 8> dtype_codes = {{{DType::Bool, "BOOL"},
                                                                            {DType::UInt8, "U8"},
                                                                            {DType::Int32, "I32"},
                                                                            {DType::Int64, "I64"},
                                                                            {DType::Float16, "F16"},
                                                                            {DType::BFloat16, "BF16"},
                                                                            {DType::Float32, "F32"},
                                                                            {DType::Float64, "F64"}}};

/// One tensor of a header. The offsets count from the end of the header.
struct Entry {
  std::string name;
  DType dtype;
  Shape shape;
  std::int64_t begin;
  std::int64_t end;
};

/// Runs `action`, and reports any failure under the names of the call and the file.
template <class Action>
auto with_context(std::string_view call, const fs::path& path, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail("{}: {}: {}", call, path.string(), error.what());
  } catch (const std::system_error& error) {
    fail("{}: {}: {}", call, path.string(), error.code().message());
  }
}

std::string_view code_of(DType dtype) {
  for (const auto& [known, code] : dtype_codes) {
    if (known == dtype) return code;
  }
  internal_error("safetensors has no code for {}", dtype);
}

DType parse_dtype(const std::string& name, const Json& fields) {
  const auto field = fields.find("dtype");
  if (field == fields.end() || !field->is_string()) fail("tensor '{}' has no dtype", name);
  const auto& wanted = field->get_ref<const std::string&>();
  for (const auto& [dtype, code] : dtype_codes) {
    if (code == wanted) return dtype;
  }
  fail("tensor '{}' has the unsupported dtype {}", name, wanted);
}

std::vector<std::int64_t> parse_counts(const std::string& name, const Json& fields, const char* key) {
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() && std::in_range<std::int64_t>(item.get<std::uint64_t>());
  };
  const auto field = fields.find(key);
  if (field == fields.end() || !field->is_array() || !std::all_of(field->begin(), field->end(), is_count)) {
    fail("the {} of tensor '{}' must be a list of non-negative integers", key, name);
  }
  return field->get<std::vector<std::int64_t>>();
}

Entry parse_entry(const std::string& name, const Json& fields) {
  const DType dtype = parse_dtype(name, fields);
  const std::vector<std::int64_t> sizes = parse_counts(name, fields, "shape");
  const std::vector<std::int64_t> offsets = parse_counts(name, fields, "data_offsets");
  if (sizes.size() > max_rank) fail("tensor '{}' has {} dimensions; the most is {}", name, sizes.size(), max_rank);
  if (offsets.size() != 2) fail("tensor '{}' has {} data_offsets instead of 2", name, offsets.size());

  const Shape shape(sizes);
  // Zeros are left out, since the strides of an empty tensor must not overflow either.
  std::int64_t extent = size_of(dtype);
  for (const std::int64_t size : shape) {
    if (__builtin_mul_overflow(extent, std::max<std::int64_t>(size, 1), &extent)) {
      fail("tensor '{}' is too large: {}{}", name, dtype, shape);
    }
  }
  if (const std::int64_t bytes = shape.numel() * size_of(dtype); offsets[1] - offsets[0] != bytes) {
    fail("tensor '{}' is {}{}, which takes {} bytes, but its data_offsets are [{}, {}]", name, dtype, shape, bytes,
         offsets[0], offsets[1]);
  }
  return {.name = name, .dtype = dtype, .shape = shape, .begin = offsets[0], .end = offsets[1]};
}

std::map<std::string, std::string> parse_metadata(const Json& fields) {
  if (fields.is_null()) return {};
  if (!fields.is_object() || !std::all_of(fields.begin(), fields.end(), std::mem_fn(&Json::is_string))) {
    fail("{} must map strings to strings", metadata_key);
  }
  return fields.get<std::map<std::string, std::string>>();
}

std::string read_header(const File& file, std::int64_t file_size) {
  if (file_size < length_bytes) fail("not a safetensors file: it has only {} bytes", file_size);
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > max_header_bytes) fail("not a safetensors file: it starts with a header length of {}", length);
  if (std::cmp_greater(length, file_size - length_bytes)) {
    fail("the file is cut short: its header takes {} bytes, but only {} follow", length, file_size - length_bytes);
  }
  std::string text(length, '\0');
  file.read(length_bytes, std::as_writable_bytes(std::span(text)));
  return text;
}

/// Sorts the entries by offset, and checks that they cover the data once.
void arrange(std::vector<Entry>& entries, std::int64_t data_size) {
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  std::int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      fail("tensor '{}' starts at byte {} of the data, but what comes before ends at {}", entry.name, entry.begin,
           covered);
    }
    covered = entry.end;
  }
  if (covered > data_size)
    fail("the file is cut short: its tensors take {} bytes, but it holds {}", covered, data_size);
  if (covered < data_size) fail("{} stray bytes follow the last tensor", data_size - covered);
}

TensorFile read_file(const fs::path& path) {
  const File file(path, O_RDONLY | O_NONBLOCK);  // Opening a pipe would otherwise wait for a writer.
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode)) fail("not a regular file");
  const std::string text = read_header(file, status.st_size);
  const Json header = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) fail("the header is not a valid JSON object");

  TensorFile result;
  std::vector<Entry> entries;
  for (const auto& [name, fields] : header.items()) {
    if (name == metadata_key) {
      result.metadata = parse_metadata(fields);
    } else {
      entries.push_back(parse_entry(name, fields));
    }
  }
  const std::int64_t data_start = length_bytes + std::ssize(text);
  arrange(entries, status.st_size - data_start);

  std::vector<std::byte> bytes;
  for (const Entry& entry : entries) {
    bytes.resize(entry.end - entry.begin);
    file.read(data_start + entry.begin, bytes);
    if (entry.dtype == DType::Bool && std::ranges::any_of(bytes, [](std::byte byte) { return byte > std::byte{1}; })) {
      fail("tensor '{}' is bool, but holds a byte other than 0 or 1", entry.name);
    }
    result.tensors.emplace_back(entry.name, from_bytes(bytes, entry.shape, entry.dtype));
  }
  return result;
}

/// Widest elements first: with a header padded to 8 bytes, each tensor is then aligned for readers that map the file.
NamedTensors in_file_order(NamedTensors tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) fail("tensor '{}' is undefined", name);
  }
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& named) { return size_of(named.second.dtype()); });
  return tensors;
}

std::string make_header(const NamedTensors& tensors, const std::map<std::string, std::string>& metadata) {
  Json header = Json::object();
  std::int64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    if (name == metadata_key) fail("a tensor cannot be called '{}'", name);
    if (header.contains(name)) fail("two tensors are called '{}'", name);
    const std::int64_t begin = std::exchange(end, end + tensor.numel() * size_of(tensor.dtype()));
    header[name] = {{"dtype", code_of(tensor.dtype())},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {begin, end}}};
  }
  if (!metadata.empty()) header[metadata_key] = metadata;

  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    fail("names and metadata must be valid UTF-8");
  }
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > max_header_bytes) fail("the header takes {} bytes; the most is {}", text.size(), max_header_bytes);
  return text;
}

/// A file that replaces another is no more open to other users than that one was.
mode_t mode_for(const fs::path& path) {
  const fs::file_status old = fs::status(path);
  if (!fs::exists(old)) return 0666;
  if (!fs::is_regular_file(old)) fail("not a regular file");
  return static_cast<mode_t>(old.permissions() & fs::perms::all);
}

void write_file(const fs::path& path, const TensorFile& contents) {
  const NamedTensors tensors = in_file_order(contents.tensors);
  const std::string header = make_header(tensors, contents.metadata);
  const std::uint64_t length = header.size();

  PendingFile file(path, mode_for(path));
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(std::as_bytes(std::span(header)));
  std::vector<std::byte> bytes;
  for (const auto& [name, tensor] : tensors) {
    bytes.resize(tensor.numel() * size_of(tensor.dtype()));
    if (!bytes.empty()) tensor.read(tensor.dtype(), bytes);
    file.write(bytes);
  }
  file.publish_durably();
}

}  // namespace

const Tensor& TensorFile::at(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &NamedTensors::value_type::first);
  if (found == tensors.end()) fail("TensorFile::at: none of the {} tensors is called '{}'", tensors.size(), name);
  return found->second;
}

TensorFile load_safetensors(const fs::path& path) {
  return with_context("load_safetensors", path, [&] { return read_file(path); });
}

void save_safetensors(const fs::path& path, const TensorFile& file) {
  with_context("save_safetensors", path, [&] { write_file(path, file); });
}

}  // namespace warmfuse
