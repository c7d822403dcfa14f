// What the sanitizers ask of a program. Each test program has these.

#include <unistd.h>

namespace {

const pid_t first_process = getpid();

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the sanitizers look for these names.

/// A forked child has the memory of its parent's other threads, and nothing that points to it.
extern "C" int __lsan_is_turned_off() { return getpid() != first_process ? 1 : 0; }

/// The C library's newlocale never frees its copy of LOCPATH, which a test sets. Open MPI leaks the rest, even in a
/// program that only starts and stops it. We never call asprintf, whose caller the sanitizer cannot see.
extern "C" const char* __lsan_default_suppressions() {
  return "leak:argz_add_sep\n"
         "leak:libmpi.so\nleak:libpmix.so\nleak:libhwloc.so\nleak:/openmpi/\nleak:vasprintf";
}

#ifdef __SANITIZE_ADDRESS__
/// Keeps Open MPI's components loaded, so that their leaks have a name at exit.
extern "C" int dlclose(void* /*library*/) { return 0; }
#endif

/// A forked child starts workers of its own. This is called before the sanitizer can follow a call.
extern "C" __attribute__((no_sanitize("thread"))) const char* __tsan_default_options() { return "die_after_fork=0"; }

/// Open MPI's transports take their own locks in either order. Only one thread calls them at a time.
extern "C" __attribute__((no_sanitize("thread"))) const char* __tsan_default_suppressions() {
  return "deadlock:mca_btl_vader.so\ndeadlock:mca_btl_tcp.so";
}

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
