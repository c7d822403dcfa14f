// A safetensors file is the length of a JSON header, the header, and the elements of the tensors, back to back.

#include "runtime/io/safetensors.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <system_error>

#include "support/error.h"
#include "support/file.h"

namespace warmfuse {
namespace safetensors {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

/// Widest elements first: with a header padded to 8 bytes, each tensor is then aligned for readers that map the file.
NamedTensors in_file_order(NamedTensors tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) fail("tensor '{}' is undefined", name);
  }
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& named) { return size_of(named.second.dtype()); });
  return tensors;
}

void write_file(const fs::path& path, const TensorFile& contents) {
  const NamedTensors tensors = in_file_order(contents.tensors);
  std::vector<Entry> entries;
  for (const auto& [name, tensor] : tensors) append_entry(entries, name, tensor.dtype(), tensor.shape());
  const std::string header = make_header(entries, contents.metadata);

  if (exists(path) && !is_regular_file(path)) fail("not a regular file");
  PendingFile file(path);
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

void with_context(std::string_view context, FunctionRef<void()> action) {
  try {
    action();
  } catch (const Error& error) {
    fail("{}: {}", context, error.what());
  } catch (const std::system_error& error) {
    fail("{}: {}", context, error.code().message());
  } catch (const std::bad_alloc&) {
    fail("{}: out of memory", context);
  }
}

}  // namespace safetensors

const Tensor& TensorFile::at(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &NamedTensors::value_type::first);
  if (found == tensors.end()) fail("TensorFile::at: none of the {} tensors is called '{}'", tensors.size(), name);
  return found->second;
}

void save_safetensors(const std::filesystem::path& path, const TensorFile& file) {
  safetensors::with_context("save_safetensors: " + path.string(), [&] { safetensors::write_file(path, file); });
}

}  // namespace warmfuse
