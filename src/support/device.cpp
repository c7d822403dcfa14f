#include "warmfuse/device.h"

#include <charconv>
#include <limits>
#include <ostream>

#include "support/error.h"

namespace warmfuse {

Device::Device(std::string_view name) {
  if (name == "cpu") return;
  constexpr std::string_view numbered = "cuda:";
  int index = 0;
  bool valid = name == "cuda";
  if (name.starts_with(numbered)) {
    const char* const end = name.data() + name.size();
    const auto [rest, error] = std::from_chars(name.data() + numbered.size(), end, index);
    valid = error == std::errc() && rest == end;
  }
  if (!valid) fail("Device: '{}' is not cpu, cuda or cuda:N", name);
  *this = cuda(index);
}

Device Device::cuda(int index) {
  if (index < 0 || index > std::numeric_limits<std::int8_t>::max()) fail("Device: there is no cuda:{}", index);
  Device device;
  device.index_ = static_cast<std::int8_t>(index);
  return device;
}

std::string to_string(Device device) { return device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.index()); }

std::ostream& operator<<(std::ostream& stream, Device device) { return stream << to_string(device); }

}  // namespace warmfuse
