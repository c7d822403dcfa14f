#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/run/compiled.h"

// What the runtime tells the log and the trace.
namespace warmfuse::runtime {

/// Of the compiled function, or "eager".
std::string_view function_name(const Account* account);
/// The first digits of a program id, which name its core in traces, logs and dumps.
std::string short_id(const cache::Key& id);

/// Counts a hit too.
void note_hit(Account* account, Counter counter, const cache::Key& id);
void note_miss(const Account* account, const Compiled& compiled, const MissReason& reason, double milliseconds);
/// A `Capture::Once` body is about to run, because of what has `changed`.
void note_capture(const Account& account, std::string_view changed, bool is_first);
/// Counts a lease taken (`sign` 1) or returned (-1) too.
void note_lease(Account* account, int sign, std::int64_t bytes);
/// Samples the memory counters. Only while tracing.
void note_memory();

/// For each module path in a recorded program, the first node that has it.
ModuleNodes module_nodes(const ir::Program& program);
/// How the paths differ in `program`, another recording with the same id.
exec::ModuleRenames module_renames(const ModuleNodes& nodes, const ir::Program& program);

}  // namespace warmfuse::runtime
