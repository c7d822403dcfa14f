// What the sanitizers ask of a program. Each test program has these.

#include <unistd.h>

namespace {

const pid_t first_process = getpid();

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the sanitizers look for these names.

/// A forked child has the memory of its parent's other threads, and nothing that points to it.
extern "C" int __lsan_is_turned_off() { return getpid() != first_process ? 1 : 0; }

/// The C library's newlocale never frees its copy of LOCPATH, which a test sets.
extern "C" const char* __lsan_default_suppressions() { return "leak:argz_add_sep"; }

/// A forked child starts workers of its own. This is called before the sanitizer can follow a call.
extern "C" __attribute__((no_sanitize("thread"))) const char* __tsan_default_options() { return "die_after_fork=0"; }

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
