// A safetensors file is the length of a JSON header, the header, and the elements of the tensors, back to back.

#include "runtime/safetensors.h"

#include <fcntl.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <system_error>
#include <utility>

#include "runtime/recorder.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace warmfuse {
namespace safetensors {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr std::int64_t length_bytes = 8;

/// Runs `action`, and reports any failure under the names of the call and the file.
template <class Action>
auto with_context(std::string_view call, const fs::path& path, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail("{}: {}: {}", call, path.string(), error.what());
  } catch (const std::system_error& error) {
    fail("{}: {}: {}", call, path.string(), error.code().message());
  } catch (const std::bad_alloc&) {
    fail("{}: {}: out of memory", call, path.string());
  }
}

std::string read_header(const File& file, std::int64_t file_size) {
  if (file_size < length_bytes) fail("not a safetensors file: it has only {} bytes", file_size);
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > max_header_bytes) {
    fail("not a safetensors file: it starts with a header length of {}, and the most is {}", length, max_header_bytes);
  }
  if (std::cmp_greater(length, file_size - length_bytes)) {
    fail("the file is cut short: its header takes {} bytes, but only {} follow", length, file_size - length_bytes);
  }
  std::string text(length, '\0');
  file.read(length_bytes, std::as_writable_bytes(std::span(text)));
  return text;
}

/// The system would promise the memory tensor by tensor, and end the process when that ran out.
void check_room(std::int64_t bytes) {
  struct sysinfo machine = {};
  if (!default_device().is_cpu() || sysinfo(&machine) != 0) return;
  const std::uint64_t memory = (std::uint64_t{machine.totalram} + machine.totalswap) * machine.mem_unit;
  if (std::cmp_greater(bytes, memory))
    fail("its tensors take {} bytes, and this machine has {} bytes of memory", bytes, memory);
}

TensorFile read_file(const fs::path& path, MetadataCheck check) {
  const File file(path, O_RDONLY | O_NONBLOCK);  // Opening a pipe would otherwise wait for a writer.
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode)) fail("not a regular file");
  const std::string text = read_header(file, status.st_size);
  const std::int64_t data_start = length_bytes + std::ssize(text);
  Header header = parse_header(text, status.st_size - data_start, check);
  check_room(status.st_size - data_start);

  TensorFile result = {.metadata = std::move(header.metadata)};
  for (Entry& entry : header.entries) {
    const runtime::Array array = runtime::Array::allocate(entry.dtype, entry.shape);
    const std::span bytes(array.data(), static_cast<std::size_t>(array.bytes()));
    file.read(data_start + entry.begin, bytes);
    if (entry.dtype == DType::Bool && std::ranges::any_of(bytes, [](std::byte byte) { return byte > std::byte{1}; })) {
      fail("tensor '{}' is bool, but holds a byte other than 0 or 1", excerpt(entry.name));
    }
    result.tensors.emplace_back(std::move(entry.name), runtime::tensor_of(array.on(default_device())));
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

TensorFile load(std::string_view call, const fs::path& path, MetadataCheck check) {
  return with_context(call, path, [&] { return read_file(path, check); });
}

}  // namespace safetensors

const Tensor& TensorFile::at(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &NamedTensors::value_type::first);
  if (found == tensors.end()) fail("TensorFile::at: none of the {} tensors is called '{}'", tensors.size(), name);
  return found->second;
}

TensorFile load_safetensors(const std::filesystem::path& path) {
  return safetensors::load("load_safetensors", path, [](const safetensors::Metadata&) {});
}

void save_safetensors(const std::filesystem::path& path, const TensorFile& file) {
  safetensors::with_context("save_safetensors", path, [&] { safetensors::write_file(path, file); });
}

}  // namespace warmfuse
