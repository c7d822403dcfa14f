#pragma once

#include <filesystem>
#include <string>

#include "ranks.h"
#include "temporary_folder.h"

namespace warmfuse::test {

/// A temporary folder of rank 0's, which every rank uses.
class SharedFolder {
 public:
  SharedFolder() {
    const DeviceScope on_cpu(Device::cpu());
    std::string name = own_.path().string();
    name.resize(PATH_MAX);
    const Tensor bytes = from_bytes(std::as_bytes(std::span(name)), {PATH_MAX}, DType::UInt8);
    broadcast(bytes, 0).read(DType::UInt8, std::as_writable_bytes(std::span(name)));
    path_ = name.substr(0, name.find('\0'));
  }
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder() { ProcessGroup().barrier(); }

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  TemporaryFolder own_;
  std::filesystem::path path_;
};

}  // namespace warmfuse::test
