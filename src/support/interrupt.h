#pragma once

#include <chrono>
#include <exception>

// Stopping a long run, as Ctrl-C does in Python.
namespace warmfuse {

struct Interrupted : std::exception {
  const char* what() const noexcept override { return "the run was interrupted"; }
};

/// `is_asked` says whether this thread's run should stop. It is called on that thread, under no lock.
void set_interrupt_source(bool (*is_asked)());

/// Until its end, this thread's work has changed nothing that outlasts it, and so may be given up.
class InterruptibleScope {
 public:
  InterruptibleScope();
  InterruptibleScope(const InterruptibleScope&) = delete;
  InterruptibleScope& operator=(const InterruptibleScope&) = delete;
  ~InterruptibleScope() { current = outer_; }

  /// Within a scope, asks the source ten times a second at most, and throws `Interrupted` if that says so.
  static void poll() {
    if (current != nullptr) current->ask();
  }

 private:
  void ask();

  static constinit thread_local InterruptibleScope* current;
  InterruptibleScope* outer_ = current;
  std::chrono::steady_clock::time_point asked_;
};

}  // namespace warmfuse
