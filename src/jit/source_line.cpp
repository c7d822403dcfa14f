#include "jit/source_line.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fmt/format.h>
#include <link.h>
#include <llvm/DebugInfo/Symbolize/Symbolize.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <future>
#include <span>
#include <vector>

#include "support/process_mutex.h"

namespace warmfuse::exec {
namespace {

// Our headers, the standard library's, the C library's start of a program or thread, and a sanitizer's wrappers.
constexpr auto library_folders =
    std::to_array<std::string_view>({"/include/warmfuse/", "/c++/", "sysdeps/", "csu/", "nptl/", "/sanitizer_common/"});

constinit std::atomic<SourceLine (*)()> source_line_finder = nullptr;

/// The lines that a call belongs to, from the innermost inlined function on.
std::vector<llvm::DILineInfo> lines_of_call(llvm::symbolize::LLVMSymbolizer& symbolizer, void* return_address) {
  Dl_info symbol;
  void* found = nullptr;
  if (dladdr1(return_address, &symbol, &found, RTLD_DL_LINKMAP) == 0) return {};
  const link_map& object = *static_cast<const link_map*>(found);
  const std::string path = *object.l_name != 0 ? object.l_name : "/proc/self/exe";
  llvm::Expected<llvm::DIInliningInfo> frames =
      symbolizer.symbolizeInlinedCode(path, {reinterpret_cast<std::uintptr_t>(return_address) - object.l_addr - 1});
  std::vector<llvm::DILineInfo> lines;
  if (!frames) {
    llvm::consumeError(frames.takeError());
    return lines;
  }
  for (std::uint32_t i = 0; i < frames->getNumberOfFrames(); ++i) {
    if (frames->getFrame(i).Line != 0) lines.push_back(frames->getFrame(i));
  }
  return lines;
}

std::string first_line_of_user(std::span<void* const> stack) {
  const DelayFork delay;
  llvm::symbolize::LLVMSymbolizer::Options options;
  options.UseSymbolTable = false;
  llvm::symbolize::LLVMSymbolizer symbolizer(options);
  std::string own_sources;  // Known from this file's frame, if the library has debug information.
  for (void* const address : stack) {
    for (const llvm::DILineInfo& line : lines_of_call(symbolizer, address)) {
      const std::filesystem::path file = std::filesystem::path(line.FileName).lexically_normal();
      const std::string& name = file.native();
      if (name.ends_with("/jit/source_line.cpp")) own_sources = file.parent_path().parent_path() / "";
      const auto is_in = [&](std::string_view folder) { return name.find(folder) != std::string::npos; };
      if (!own_sources.empty() && name.starts_with(own_sources)) continue;
      if (std::ranges::none_of(library_folders, is_in))
        return fmt::format("{}:{}", file.filename().string(), line.Line);
    }
  }
  return {};
}

}  // namespace

SourceLine current_source_line() {
  if (SourceLine(*const finder)() = source_line_finder) return finder();
  std::vector<void*> stack(32);
  stack.resize(backtrace(stack.data(), static_cast<int>(stack.size())));
  const auto find = [stack = std::move(stack)] { return first_line_of_user(stack); };
  return [line = std::async(std::launch::deferred, find).share()] { return line.get(); };
}

void set_source_line_finder(SourceLine (*finder)()) { source_line_finder = finder; }

}  // namespace warmfuse::exec
