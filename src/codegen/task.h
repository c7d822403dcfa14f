#pragma once

#include <optional>
#include <span>
#include <vector>

#include "codegen/lower.h"

namespace warmfuse::codegen {

/// A group, and its loop unless it is a scan, a grouped matmul, a running sum, a sort, a check or a collective.
struct Task {
  const Group* group = nullptr;
  ir::Id anchor = ir::no_id;
  /// The anchor's op; Copy for a plain loop, which has none.
  ir::Op op = ir::Op::Copy;
  std::optional<Loop> loop;
  /// Whether it runs at the same time as the task before it, and so may share no memory with that one.
  bool joins_previous = false;
};

/// One for each group, in order.
std::vector<Task> tasks_of(const ir::Program& program, const Schedule& schedule);
std::int64_t count_matmuls(std::span<const Task> tasks);
/// The first of `tasks`, which may not be empty, and those that run at the same time.
std::span<const Task> first_wave(std::span<const Task> tasks);

/// The nodes whose memory a task reads, and those whose memory it writes.
struct Uses {
  std::vector<ir::Id> reads;
  std::vector<ir::Id> writes;
};
Uses uses_of(const ir::Program& program, const Schedule& schedule, const Task& task);

}  // namespace warmfuse::codegen
