#pragma once

#include <compare>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)

namespace warmfuse {

/// Where a tensor's elements are: in the CPU's memory, or on a GPU.
class Device {
 public:
  /// The CPU.
  constexpr Device() = default;
  /// From "cpu", "cuda" or "cuda:N".
  explicit Device(std::string_view name);

  /// The CPU.
  static constexpr Device cpu() { return {}; }
  /// An NVIDIA GPU. Whether it exists is checked when it is first used.
  static Device cuda(int index = 0);

  // The kind of device.
  constexpr bool is_cpu() const { return index_ < 0; }    ///< Whether it is the CPU.
  constexpr bool is_cuda() const { return index_ >= 0; }  ///< Whether it is an NVIDIA GPU.
  /// A GPU's number; -1 for the CPU.
  constexpr int index() const { return index_; }

  /// The CPU comes before every GPU.
  friend constexpr auto operator<=>(Device, Device) = default;

 private:
  std::int8_t index_ = -1;
};

/// "cpu" or "cuda:N".
std::string to_string(Device device);
std::ostream& operator<<(std::ostream& stream, Device device);

}  // namespace warmfuse

#pragma GCC visibility pop
