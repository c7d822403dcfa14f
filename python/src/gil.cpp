#include "gil.h"

#include <unistd.h>

#include <atomic>
#include <unordered_set>

#include "runtime/record/recorder.h"

namespace warmfuse::python {
namespace {

constinit std::atomic<Guarded*> waiting_for_gil = nullptr;

/// An exiting Python ends its daemon threads, when they next want the GIL, by an unwinding that would abort.
template <class Call>
auto or_stop_at_exit(const Call& call) {
  try {
    return call();
  } catch (...) {
    while (true) pause();
  }
}

void take_gil(PyThreadState* state) {
  or_stop_at_exit([&] { PyEval_RestoreThread(state); });
}

std::unordered_set<nb::object*>& kept_objects() {
  static auto* const objects = new std::unordered_set<nb::object*>;
  return *objects;
}

/// Null while this thread has the GIL, or has not given it up here.
constinit thread_local PyThreadState* given_up = nullptr;

}  // namespace

Unlocked::Unlocked(bool wanted) : state_(wanted ? PyEval_SaveThread() : nullptr) { given_up = state_; }

Unlocked::~Unlocked() {
  if (state_ == nullptr) return;
  take_gil(state_);
  given_up = nullptr;
  if (waiting_for_gil.load(std::memory_order_relaxed) == nullptr) return;
  for (Guarded* guarded = waiting_for_gil.exchange(nullptr); guarded != nullptr;)
    delete std::exchange(guarded, guarded->next);
}

UnlockedToRun::UnlockedToRun() : Unlocked(runtime::recording().runs_each_op()) {}

Locked::Locked() : taken_(given_up != nullptr) {
  if (taken_) take_gil(std::exchange(given_up, nullptr));
}

Locked::~Locked() {
  if (taken_) given_up = PyEval_SaveThread();
}

bool has_gil() noexcept {
  // The stable ABI lacks the second call. Before Python 3.12, the first answers for whichever thread has the GIL.
#ifdef Py_LIMITED_API
  return PyThreadState_GetDict() != nullptr;
#else
  return PyGILState_Check() != 0;
#endif
}

nb::object call_python(nb::handle function, nb::handle args, nb::handle kwargs) {
  nb::object result =
      nb::steal(or_stop_at_exit([&] { return PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()); }));
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

void Guarded::release(Guarded* guarded) noexcept {
  if (!nb::is_alive()) return;
  if (given_up == nullptr && has_gil()) {
    delete guarded;
    return;
  }
  guarded->next = waiting_for_gil.load();
  while (!waiting_for_gil.compare_exchange_weak(guarded->next, guarded)) {
  }
}

struct Kept::Entry : Guarded {
  explicit Entry(nb::handle given) : object(nb::borrow(given)) { kept_objects().insert(&object); }
  ~Entry() override { kept_objects().erase(&object); }

  nb::object object;
};

Kept::Kept(nb::handle object) : entry_(new Entry(object), &Guarded::release) {}

nb::object Kept::get() const {
  if (!entry_->object.is_valid()) throw Error("warmfuse has let go of its Python objects, as Python is exiting");
  return entry_->object;
}

void Kept::release_all() {
  while (!kept_objects().empty()) {  // Each may take others with it.
    const nb::object last = std::move(*kept_objects().extract(kept_objects().begin()).value());
  }
}

}  // namespace warmfuse::python
