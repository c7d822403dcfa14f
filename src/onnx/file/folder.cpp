#include "onnx/file/folder.h"

#include <fcntl.h>

#include <algorithm>
#include <system_error>

#include "onnx/file/file.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace warmfuse::onnx {

namespace fs = std::filesystem;

ModelFolder::ModelFolder(const fs::path& model)
    : folder_(canonical(absolute(model).parent_path())), real_folder_(canonical(model).parent_path()) {}

fs::path ModelFolder::resolve(const std::string& location) const {
  const fs::path relative = location;
  const bool climbs = std::ranges::count(relative, fs::path("..")) > 0;
  if (location.empty() || location.find('\0') != std::string::npos || relative.is_absolute() || climbs)
    fail("its external data '{}' is not in the model's folder", excerpt(location));
  const fs::path& home = exists(folder_ / relative) ? folder_ : real_folder_;
  fs::path real = canonical(home / relative);
  // A link to the data stays behind when the model's link is turned to another model.
  if (exists(real_folder_ / relative) && canonical(real_folder_ / relative) != real) {
    fail("it is a link, and its external data could be '{}' or '{}'; remove the wrong one",
         printable((folder_ / relative).string()), printable((real_folder_ / relative).string()));
  }
  const bool is_below = std::ranges::mismatch(home, real).in1 == home.end();
  if (!is_below && real.parent_path() != real_folder_)
    fail("its external data '{}' is a link out of the model's folder", excerpt(location));
  return real;
}

std::vector<std::byte> ModelFolder::read(const std::string& location, std::int64_t offset, std::int64_t bytes) {
  // Tensors may share bytes, as tied weights do, but a small file must not fill the memory so.
  constexpr std::int64_t most_readings = 4;
  try {
    const fs::path& real = *files_.insert(resolve(location)).first;
    const File file(real, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);  // A pipe would block.
    const struct stat status = file.status();
    if (!S_ISREG(status.st_mode)) fail("its external data '{}' is not a regular file", excerpt(location));
    if (offset > status.st_size || bytes > status.st_size - offset) {
      fail("its external data '{}' has {} bytes, and is cut short: it needs {} from {} on", excerpt(location),
           status.st_size, bytes, offset);
    }
    std::int64_t& total = bytes_read_[{status.st_dev, status.st_ino}];
    total += bytes;
    if (total / most_readings > status.st_size)
      fail("the tensors in '{}' add up to more than {} times its size", excerpt(location), most_readings);
    std::vector<std::byte> data(bytes);
    file.read(offset, data);
    return data;
  } catch (const std::system_error& error) {
    fail("its external data '{}': {}", excerpt(location), error.code().message());
  }
}

void about_file(std::string_view op, const fs::path& path, FunctionRef<void()> body) {
  const std::string name = printable(path.string());
  try {
    body();
  } catch (const Error& error) {
    fail("{}: {}: {}", op, name, error.what());
  } catch (const std::system_error& error) {
    fail("{}: {}: {}", op, name, error.code().message());
  } catch (const std::bad_alloc&) {
    fail("{}: {}: out of memory", op, name);
  }
}

}  // namespace warmfuse::onnx
