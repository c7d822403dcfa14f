#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <utility>

// The engine runs without the GIL, and never waits for it while it holds a lock: callbacks are made under no lock,
// and what Python owns is let go of later, by a thread that has the GIL.
namespace warmfuse::python {

namespace nb = nanobind;

/// Gives up the GIL until the end of the scope.
class Unlocked {
 public:
  explicit Unlocked(bool wanted = true);
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* state_;
};

/// The same for an op that reads no value, unless it is only recorded: that is over sooner than the GIL would be back.
struct UnlockedToRun : Unlocked {
  UnlockedToRun();
};

/// Takes the GIL until the end of the scope, whether or not an `Unlocked` has given it up.
class Locked {
 public:
  Locked();
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked();

 private:
  bool taken_;
};

/// Whether this thread has the GIL. Any thread may ask.
bool has_gil() noexcept;

/// Calls Python code. If Python exits meanwhile, a daemon thread stops in there, and does not unwind the engine.
nb::object call_python(nb::handle function, nb::handle args, nb::handle kwargs = {});

/// Something whose destructor needs the GIL.
struct Guarded {
  Guarded() = default;
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  virtual ~Guarded() = default;

  /// Deletes it now if this thread has the GIL, or else when any `Unlocked` next ends.
  static void release(Guarded* guarded) noexcept;

  Guarded* next = nullptr;
};

/// A value of Python's that the engine may copy and drop without the GIL.
template <class T>
std::shared_ptr<const T> guard(T value) {
  struct Box : Guarded {
    explicit Box(T&& given) : content(std::move(given)) {}
    T content;
  };
  const std::shared_ptr<Box> box(new Box(std::move(value)), &Guarded::release);
  return {box, &box->content};
}

/// An object that the engine keeps. Python's collector cannot see cycles through it, so all are let go of at exit.
class Kept {
 public:
  Kept() = default;
  explicit Kept(nb::handle object);
  /// Needs the GIL.
  nb::object get() const;

  static void release_all();

 private:
  struct Entry;
  std::shared_ptr<Entry> entry_;
};

}  // namespace warmfuse::python
