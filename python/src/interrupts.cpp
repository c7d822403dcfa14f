// Ctrl-C stops a long run.

#include <unistd.h>

#include <csignal>

#include "binding.h"
#include "support/interrupt.h"

namespace warmfuse::python {
namespace {

/// The part of `signal` that is written in C. Any Python code would run the pending handlers, in the middle of a run.
nb::handle signals;

/// A handler of the user's own may not want the step to stop, so it is left to run after that.
bool takes_ctrl_c() {
  if (gettid() != getpid()) return false;
  const Locked locked;
  return signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler")) && PyOS_InterruptOccurred() != 0;
}

void as_keyboard_interrupt(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
  }
}

}  // namespace

void bind_interrupts() {
  signals = nb::module_::import_("_signal").release();
  nb::register_exception_translator(as_keyboard_interrupt);
  set_interrupt_source(takes_ctrl_c);
}

}  // namespace warmfuse::python
