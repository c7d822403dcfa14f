// Forwards to the real NVRTC, and hands out an image of the PTX in place of the cubin, which does not contain it.
#include <dlfcn.h>
#include <fmt/core.h>
#include <nvrtc.h>

#include <cstdlib>
#include <cstring>
#include <string>

#include "simulator/image.h"

namespace {

[[noreturn]] void give_up() {
  fmt::print(stderr, "simulator: cannot use the real NVRTC (set WARMFUSE_SIMULATOR_NVRTC): {}\n", dlerror());
  std::abort();
}

void* open_real_library() {
  const char* chosen = std::getenv("WARMFUSE_SIMULATOR_NVRTC");
  const std::string path = chosen ? chosen : WARMFUSE_NVRTC_LIBRARY;
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) give_up();
  // NVRTC opens its builtins by bare name, which finds the ones beside it only if they are loaded already.
  int major = 0, minor = 0;
  reinterpret_cast<decltype(&nvrtcVersion)>(dlsym(library, "nvrtcVersion"))(&major, &minor);
  const std::string folder = path.substr(0, path.rfind('/') + 1);
  dlopen(fmt::format("{}libnvrtc-builtins.so.{}.{}", folder, major, minor).c_str(), RTLD_NOW);
  return library;
}

void* real_symbol(const char* name) {
  static void* const library = open_real_library();
  void* symbol = dlsym(library, name);
  if (!symbol) give_up();
  return symbol;
}

#define REAL(name) reinterpret_cast<decltype(&(name))>(real_symbol(#name))

std::string read_text(nvrtcProgram program, decltype(&nvrtcGetPTXSize) get_size, decltype(&nvrtcGetPTX) get) {
  size_t size = 0;
  if (get_size(program, &size) != NVRTC_SUCCESS || size == 0) return {};
  std::string text(size, '\0');
  get(program, text.data());
  text.pop_back();
  return text;
}

/// Empty where there is no cubin, as under a virtual architecture.
nvrtcResult make_image(nvrtcProgram program, std::string& image) {
  size_t cubin_size = 0;
  const nvrtcResult result = REAL(nvrtcGetCUBINSize)(program, &cubin_size);
  if (result != NVRTC_SUCCESS || cubin_size == 0) return result;

  image = warmfuse::simulator::image_header;
  const std::string log = read_text(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
  const std::string entry = "Compiling entry function '", used = "Used ";
  for (size_t at = log.find(entry); at != std::string::npos; at = log.find(entry, at)) {
    at += entry.size();
    const size_t count = log.find(used, at);
    if (count == std::string::npos) break;
    image +=
        fmt::format("{} {}\n", log.substr(at, log.find('\'', at) - at), std::stoi(log.substr(count + used.size(), 4)));
  }
  image += '\n' + read_text(program, nvrtcGetPTXSize, nvrtcGetPTX) + '\0';
  return NVRTC_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the library's own names.
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  if (!size) return NVRTC_ERROR_INVALID_INPUT;
  std::string image;
  const nvrtcResult result = make_image(program, image);
  *size = image.size();
  return result;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  if (!cubin) return NVRTC_ERROR_INVALID_INPUT;
  std::string image;
  const nvrtcResult result = make_image(program, image);
  image.copy(cubin, image.size());
  return result;
}

const char* nvrtcGetErrorString(nvrtcResult result) { return REAL(nvrtcGetErrorString)(result); }
nvrtcResult nvrtcVersion(int* major, int* minor) { return REAL(nvrtcVersion)(major, minor); }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return REAL(nvrtcGetNumSupportedArchs)(count); }
nvrtcResult nvrtcGetSupportedArchs(int* architectures) { return REAL(nvrtcGetSupportedArchs)(architectures); }
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int count,
                               const char* const* headers, const char* const* header_names) {
  return REAL(nvrtcCreateProgram)(program, source, name, count, headers, header_names);
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return REAL(nvrtcDestroyProgram)(program); }
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  return REAL(nvrtcCompileProgram)(program, count, options);
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) { return REAL(nvrtcGetPTXSize)(program, size); }
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) { return REAL(nvrtcGetPTX)(program, ptx); }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return REAL(nvrtcGetProgramLogSize)(program, size);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) { return REAL(nvrtcGetProgramLog)(program, log); }
nvrtcResult nvrtcAddNameExpression(nvrtcProgram program, const char* expression) {
  return REAL(nvrtcAddNameExpression)(program, expression);
}
nvrtcResult nvrtcGetLoweredName(nvrtcProgram program, const char* expression, const char** name) {
  return REAL(nvrtcGetLoweredName)(program, expression, name);
}
// NOLINTEND(readability-identifier-naming)
