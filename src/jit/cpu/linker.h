#pragma once

#include <string_view>

namespace llvm::orc {
class JITDylib;
}

namespace warmfuse::exec::cpu {

/// An object file, linked into this process by LLVM ORC for as long as this lives.
class LinkedObject {
 public:
  LinkedObject(std::string_view object, const char* entry_name);
  LinkedObject(const LinkedObject&) = delete;
  LinkedObject& operator=(const LinkedObject&) = delete;
  ~LinkedObject();

  void* entry() const { return entry_; }

 private:
  llvm::orc::JITDylib* library_ = nullptr;
  void* entry_ = nullptr;
};

}  // namespace warmfuse::exec::cpu
