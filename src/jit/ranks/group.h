#pragma once

#include <string>
#include <string_view>
#include <vector>

// The groups of a job's processes. They last until the process ends, so programs name them by id.
namespace warmfuse::exec::ranks {

struct Group {
  int id = 0;
  int rank = 0;
  /// Each member's rank in the job.
  std::vector<int> members;

  int size() const { return static_cast<int>(members.size()); }
};

/// Id 0 is this process alone.
const Group& group(int id);
/// The first call joins the job, if a launcher has started one of several ranks.
const Group& world();
/// Every member of `parent` must call these.
const Group& split(const Group& parent, int color, int key);
/// The same ranks, for exchanges that keep no order with those of `parent`.
const Group& twin(const Group& parent);

/// Such as "ranks 0, 2".
std::string to_string(const Group& group);
/// Prints `reason` and ends the process, upon which the launcher ends the others. An exception would leave them
/// waiting, and transfers writing to freed memory.
[[noreturn]] void end_job(std::string_view reason);

}  // namespace warmfuse::exec::ranks
