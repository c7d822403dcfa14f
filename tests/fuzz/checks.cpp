#include "fuzz/checks.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "support/error.h"
#include "support/text.h"
#include "temporary_folder.h"

namespace warmfuse::fuzz {

void require(bool holds, std::string_view what) {
  if (!holds) throw std::logic_error(std::string(what));
}

bool accepts(std::string_view subject, const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    const std::string message = error.what();
    require(message.size() < 2000 && printable(message) == message, "unreadable refusal: " + excerpt(message));
    require(message.find(subject) != std::string::npos, "vague refusal: " + message);
    return false;
  }
}

std::string file_of(std::string_view bytes) {
  static const int descriptor = memfd_create("input", 0);
  require(fchmod(descriptor, S_IRUSR | S_IWUSR) == 0 && ftruncate(descriptor, std::ssize(bytes)) == 0 &&
              pwrite(descriptor, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "cannot write the input");
  return "/proc/self/fd/" + std::to_string(descriptor);
}

std::string written_by(const std::function<void(const std::filesystem::path&)>& write) {
  const TemporaryFolder folder;
  write(folder / "file");
  return read_bytes(folder / "file");
}

const std::filesystem::path& scratch_folder() {
  static const TemporaryFolder folder;
  return folder.path();
}

std::string_view take_line(std::string_view& input) {
  const std::string_view line = input.substr(0, input.find('\n'));
  input.remove_prefix(std::min(line.size() + 1, input.size()));
  return line;
}

std::string framed(std::string_view input) {
  const std::uint64_t length = input.find('\n');
  if (!input.starts_with("{\"") || length == std::string_view::npos) return std::string(input);
  std::string bytes(sizeof length, '\0');
  std::memcpy(bytes.data(), &length, sizeof length);
  return bytes.append(input.substr(0, length)).append(input.substr(length + 1));
}

std::string unframed(std::string_view file) {
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof length);
  return std::string(file.substr(sizeof length)).insert(length, "\n");
}

std::string elements_of(const Tensor& tensor) {
  std::string bytes(tensor.numel() * size_of(tensor.dtype()), '\0');
  tensor.read(tensor.dtype(), std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

}  // namespace warmfuse::fuzz
