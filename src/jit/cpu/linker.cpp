#include "jit/cpu/linker.h"

#include <dlfcn.h>
#include <llvm/ExecutionEngine/Orc/Core.h>
#include <llvm/ExecutionEngine/Orc/ExecutionUtils.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#if __has_include(<llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>)  // In LLVM 19, Core.h brings it.
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>
#endif

#include "support/error.h"
#include "support/process_mutex.h"

namespace warmfuse::exec::cpu {
namespace {

namespace orc = llvm::orc;

template <class T>
T checked(llvm::Expected<T> result) {
  if (!result) fail("jit: cannot load machine code: {}", llvm::toString(result.takeError()));
  return std::move(*result);
}

struct Session {
  // The default scope has this library's own dependencies, where the program's would lack those of a plugin.
  Session() {
    process.addGenerator(
        std::make_unique<orc::DynamicLibrarySearchGenerator>(llvm::sys::DynamicLibrary(RTLD_DEFAULT), '\0'));
  }

  orc::ExecutionSession execution{
      checked(orc::SelfExecutorProcessControl::Create(nullptr, std::make_unique<orc::InPlaceTaskDispatcher>()))};
  orc::ObjectLinkingLayer layer{execution};
  /// Resolves the kernels' calls to the C library.
  orc::JITDylib& process = execution.createBareJITDylib("process");
  std::uint64_t libraries = 0;
};

/// Never destroyed: kernels may outlive static destructors. Needs the linker's lock.
Session& session() {
  static auto* const instance = new Session;
  return *instance;
}

}  // namespace

LinkedObject::LinkedObject(std::string_view object, const char* entry_name) {
  const std::scoped_lock lock(process_mutex(Lock::Linker));
  orc::ExecutionSession& execution = session().execution;
  // A library of its own lets every kernel use one entry name, and be freed alone.
  library_ = &execution.createBareJITDylib(std::to_string(session().libraries++));
  library_->addToLinkOrder(session().process);
  const auto link = [&]() -> llvm::Expected<orc::ExecutorSymbolDef> {
    if (llvm::Error error = session().layer.add(*library_, llvm::MemoryBuffer::getMemBufferCopy(object))) return error;
    return execution.lookup({library_}, entry_name);
  };
  llvm::Expected<orc::ExecutorSymbolDef> symbol = link();
  if (!symbol) llvm::consumeError(execution.removeJITDylib(*library_));
  entry_ = checked(std::move(symbol)).getAddress().toPtr<void*>();
}

LinkedObject::~LinkedObject() {
  const std::scoped_lock lock(process_mutex(Lock::Linker));
  llvm::consumeError(session().execution.removeJITDylib(*library_));
}

}  // namespace warmfuse::exec::cpu
