#include "jit/guarded_block.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "support/arithmetic.h"
#include "support/error.h"

namespace warmfuse::exec {
namespace {

std::int64_t guard_bytes() { return sysconf(_SC_PAGESIZE); }

[[noreturn]] void fail_to_guard(std::size_t bytes) {
  fail("out of memory: cannot map {} bytes between guard pages", bytes);
}

}  // namespace

GuardedBlock::GuardedBlock(std::int64_t bytes, GuardedEnd end)
    : size_(static_cast<std::size_t>(bytes)),
      length_(static_cast<std::size_t>(round_up(bytes, guard_bytes()) + 2 * guard_bytes())),
      mapping_(static_cast<std::byte*>(mmap(nullptr, length_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
  if (mapping_ == MAP_FAILED) fail_to_guard(size_);
  if (!allow(PROT_READ | PROT_WRITE)) {
    munmap(mapping_, length_);
    fail_to_guard(size_);
  }
  data_ = end == GuardedEnd::Start ? mapping_ + guard_bytes() : mapping_ + length_ - guard_bytes() - size_;
  std::memset(data_, 0xFF, size_);
}

GuardedBlock::~GuardedBlock() { munmap(mapping_, length_); }

void GuardedBlock::make_read_only() const {
  if (!allow(PROT_READ)) fail_to_guard(size_);
}

bool GuardedBlock::allow(int protection) const {
  return mprotect(mapping_ + guard_bytes(), length_ - 2 * guard_bytes(), protection) == 0;
}

}  // namespace warmfuse::exec
