#include "support/dump.h"

#include <fmt/format.h>

#include <atomic>
#include <span>
#include <system_error>
#include <utility>

#include "support/file.h"
#include "support/log.h"
#include "support/settings.h"

namespace warmfuse {
namespace {

constinit thread_local DumpScope* innermost = nullptr;

/// One harmless part of a path.
std::string file_name(std::string_view name) {
  constexpr std::size_t longest = 160;  // Leaves room for a temporary file's suffix.
  std::string safe(name.substr(0, longest));
  for (char& c : safe) {
    const bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
    if (!plain) c = '_';
  }
  return safe;
}

void write_file(std::string_view folder, std::string_view stem, std::string_view extension, std::string_view text) {
  if (!dump_enabled()) return;
  const std::filesystem::path path = settings().dump_dir / folder / fmt::format("{}.{}", stem, extension);
  try {
    std::filesystem::create_directories(path.parent_path());
    constexpr mode_t anyone = 0666;
    PendingFile file(path, anyone);
    file.write(std::as_bytes(std::span(text)));
    file.publish();
  } catch (const std::system_error& error) {
    static std::atomic<bool> warned = false;
    if (warned.exchange(true)) return;
    warn(fmt::format("WARMFUSE_DUMP: cannot write {}: {}", path.string(), error.code().message()));
  }
}

}  // namespace

bool dump_enabled() { return !settings().dump_dir.empty(); }

void dump_kernel(std::string_view name, std::string_view extension, std::string_view text) {
  write_file("kernels", file_name(name), extension, text);
}

DumpScope::DumpScope(std::string_view name, std::string_view id)
    : outer_(std::exchange(innermost, this)), folder_(fmt::format("{}-{}", file_name(name), id)) {}

DumpScope::~DumpScope() { innermost = outer_; }

DumpScope* DumpScope::current() { return dump_enabled() ? innermost : nullptr; }

void DumpScope::next_stage(std::string_view name) { stage_ = fmt::format("{:02}-{}", stages_++, file_name(name)); }

void DumpScope::write(std::string_view extension, std::string_view text) const {
  write_file(folder_, stage_, extension, text);
}

}  // namespace warmfuse
