#include "jit/cpu/symbols.h"

#include <elf.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "support/error.h"
#include "support/file.h"
#include "support/log.h"
#include "support/process_mutex.h"
#include "support/settings.h"

// A debugger looks for these two names, and stops in the function to read the list. They are weak, since LLVM has
// them too. ORC's own plug-in for this never withdraws an entry, so a long run would grow without bound.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
struct DebuggerList {
  enum Action : std::uint32_t { None, Added, Removed };  // NOLINT(performance-enum-size): the interface says 32 bits.
  std::uint32_t version;
  Action action;
  warmfuse::exec::cpu::DebuggerEntry* changed;
  warmfuse::exec::cpu::DebuggerEntry* first;
};
[[gnu::weak]] constinit DebuggerList __jit_debug_descriptor = {1, DebuggerList::None, nullptr, nullptr};
[[gnu::weak, gnu::noinline]] void __jit_debug_register_code() { asm volatile("" ::: "memory"); }
}
// NOLINTEND(readability-identifier-naming)

namespace warmfuse::exec::cpu {
namespace {

void tell_debugger(DebuggerList::Action action, DebuggerEntry& entry) {
  __jit_debug_descriptor.action = action;
  __jit_debug_descriptor.changed = &entry;
  __jit_debug_register_code();
}

template <class T>
T read(const std::string& image, std::uint64_t offset) {
  if (offset > image.size() || image.size() - offset < sizeof(T)) fail("jit: a kernel's object file is cut short");
  T value;
  std::memcpy(&value, image.data() + offset, sizeof value);
  return value;
}

/// Changes the `T` at `offset`.
template <class T, class Change>
void edit(std::string& image, std::uint64_t offset, const Change& change) {
  auto value = read<T>(image, offset);
  change(value);
  std::memcpy(image.data() + offset, &value, sizeof value);
}

/// Makes an object file say that its function is called `name` and lies at `address`. Returns the function's size.
std::uint64_t relabel(std::string& image, std::string_view name, std::uint64_t address) {
  const auto header = read<Elf64_Ehdr>(image, 0);
  const auto section_at = [&](std::uint64_t index) { return header.e_shoff + index * sizeof(Elf64_Shdr); };
  const auto name_at = [&](Elf64_Word offset) {
    const std::string_view rest =
        std::string_view(image).substr(read<Elf64_Shdr>(image, section_at(header.e_shstrndx)).sh_offset + offset);
    return rest.substr(0, rest.find('\0'));
  };
  for (int index = 0; index < header.e_shnum; ++index) {
    const auto table = read<Elf64_Shdr>(image, section_at(index));
    if (table.sh_type != SHT_SYMTAB) continue;
    for (std::uint64_t at = table.sh_offset; at < table.sh_offset + table.sh_size; at += sizeof(Elf64_Sym)) {
      const auto function = read<Elf64_Sym>(image, at);
      if (function.st_info != ELF64_ST_INFO(STB_GLOBAL, STT_FUNC) || function.st_shndx == SHN_UNDEF) continue;
      edit<Elf64_Shdr>(image, section_at(function.st_shndx),
                       [&](Elf64_Shdr& code) { code.sh_addr = address - function.st_value; });
      // The unwind table reaches the code by 32-bit offsets, so it must seem to lie near. Debuggers read it from here.
      for (int other = 0; other < header.e_shnum; ++other) {
        edit<Elf64_Shdr>(image, section_at(other), [&](Elf64_Shdr& section) {
          if (name_at(section.sh_name) == ".eh_frame") section.sh_addr = address + function.st_size;
        });
      }

      // The names move to the end of the file, where there is room for one more.
      const auto names = read<Elf64_Shdr>(image, section_at(table.sh_link));
      const std::string longer = image.substr(names.sh_offset, names.sh_size).append(name) + '\0';
      edit<Elf64_Sym>(image, at, [&](Elf64_Sym& symbol) { symbol.st_name = static_cast<Elf64_Word>(names.sh_size); });
      edit<Elf64_Shdr>(image, section_at(table.sh_link), [&](Elf64_Shdr& moved) {
        moved.sh_offset = image.size();
        moved.sh_size = longer.size();
      });
      image += longer;
      return function.st_size;
    }
  }
  fail("jit: a kernel's object file defines no function");
}

/// perf reads these lines from a file that is named for the process. Needs the linker's lock.
void tell_perf(std::string_view name, std::uint64_t address, std::uint64_t size) {
  static pid_t started_by = 0;
  const bool is_first = std::exchange(started_by, getpid()) != getpid();
  const std::string path = fmt::format("/tmp/perf-{}.map", getpid());
  try {
    // Anybody may have put something under that name.
    const File file(path, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK, S_IRUSR | S_IWUSR);
    const struct stat status = file.status();
    if (status.st_uid != geteuid() || status.st_nlink != 1) throw std::system_error(EPERM, std::generic_category());
    if (is_first) file.resize(0);
    const std::string line = fmt::format("{:x} {:x} {}\n", address, size, name);
    file.write(std::as_bytes(std::span(line)));
  } catch (const std::system_error& error) {
    if (is_first) warn(fmt::format("perf will not know kernels by name: {}: {}", path, error.code().message()));
  }
}

}  // namespace

Symbol::Symbol(std::string_view name, std::string_view object, const void* address) : image_(object) {
  const auto start = reinterpret_cast<std::uint64_t>(address);
  const std::uint64_t size = relabel(image_, name, start);
  image_.shrink_to_fit();

  const std::scoped_lock lock(process_mutex(Lock::Linker));
  if (settings().perf_map) tell_perf(name, start, size);
  entry_ = {.next = __jit_debug_descriptor.first, .object = image_.data(), .size = image_.size()};
  if (entry_.next != nullptr) entry_.next->previous = &entry_;
  __jit_debug_descriptor.first = &entry_;
  tell_debugger(DebuggerList::Added, entry_);
}

Symbol::~Symbol() {
  const std::scoped_lock lock(process_mutex(Lock::Linker));
  if (entry_.next != nullptr) entry_.next->previous = entry_.previous;
  (entry_.previous != nullptr ? entry_.previous->next : __jit_debug_descriptor.first) = entry_.next;
  tell_debugger(DebuggerList::Removed, entry_);
}

}  // namespace warmfuse::exec::cpu
