#pragma once

#include "runtime/run/compiled.h"

// Cores that a function needs in every call, and that the cache's bound would evict before the next. They are held
// beside the cache until the function has gone on to others. Eager ops, whose account is null, count as one function.
namespace warmfuse::runtime {

/// Holds a core that has just been built, if it `overflows` the cache by itself, or if the function's previous call
/// built it too.
void note_built(Account* account, const CompiledPtr& compiled, bool overflows);
/// Null if it is not held.
CompiledPtr find_held(Account* account, const cache::Key& id);

void release_held_cores(const Account* account);
void release_all_held_cores();

}  // namespace warmfuse::runtime
