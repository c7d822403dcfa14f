#include "tools/profile/exchanges.h"

#include <algorithm>

namespace warmfuse::tools {

Exchanges find_exchanges(const Trace& trace) {
  Exchanges found;
  // For each name, the one process that may have it.
  std::map<std::string_view, int> owners;
  for (const Track& track : trace.tracks) {
    for (const Slice& slice : track.slices) {
      const Subject& subject = trace.subject(slice);
      const std::string_view group = subject.text("group");
      // A send lasts until it is received, and holds nobody up.
      if (subject.category != "transfer" || (group.empty() && subject.text("from").empty())) continue;
      const auto begun = static_cast<double>(slice.start);
      const double end = begun + static_cast<double>(slice.duration);
      const auto moment = [&](std::string_view key) {
        return subject.text(key).empty() ? end : std::clamp(begun + subject.number(key), 0.0, end);
      };
      if (!group.empty()) {
        std::vector<std::size_t>& parts = found.collectives[{group, subject.text("number")}];
        if ((!parts.empty() && found.all[parts[0]].subject->name != subject.name) ||
            owners.try_emplace(trace.processes[track.process], track.process).first->second != track.process) {
          found.is_one_job = false;
        }
        parts.push_back(found.all.size());
      }
      found.all.push_back({.subject = &subject,
                           .process = track.process,
                           .asked = moment("asked"),
                           .begun = begun,
                           .met = moment("met"),
                           .awaited = moment("awaited"),
                           .end = end});
    }
  }
  if (!found.is_one_job) found.collectives.clear();
  return found;
}

}  // namespace warmfuse::tools
