#include "support/interrupt.h"

#include <atomic>

namespace warmfuse {
namespace {

constinit std::atomic<bool (*)()> interrupt_source = nullptr;

}  // namespace

constinit thread_local InterruptibleScope* InterruptibleScope::current = nullptr;

void set_interrupt_source(bool (*is_asked)()) { interrupt_source = is_asked; }

InterruptibleScope::InterruptibleScope() : asked_(std::chrono::steady_clock::now()) {
  if (interrupt_source != nullptr) current = this;
}

void InterruptibleScope::ask() {
  const auto now = std::chrono::steady_clock::now();
  if (now - asked_ < std::chrono::milliseconds(100)) return;
  asked_ = now;
  if (interrupt_source.load()()) throw Interrupted();
}

}  // namespace warmfuse
