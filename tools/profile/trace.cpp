#include "tools/profile/trace.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <map>
#include <unordered_map>

#include "support/error.h"
#include "support/text.h"
#include "tools/profile/clocks.h"
#include "tools/profile/parse.h"

namespace warmfuse::tools {
namespace {

/// Sorts a track's slices, and finds which lie inside which.
void nest(std::vector<Slice>& slices) {
  std::ranges::stable_sort(slices, {}, [](const Slice& slice) { return std::pair(slice.start, -slice.duration); });
  std::vector<Slice*> open;
  const auto end_of = [](const Slice* slice) { return slice->start + slice->duration; };
  for (Slice& slice : slices) {
    while (!open.empty() && end_of(open.back()) <= slice.start) open.pop_back();
    slice.self = slice.duration;
    slice.depth = static_cast<int>(open.size());
    // A device's clock is coarse, so its neighbours may overlap a little.
    while (!open.empty() && end_of(open.back()) < end_of(&slice)) {
      open.pop_back();
      --slice.depth;
    }
    if (!open.empty()) open.back()->self = std::max<Time>(open.back()->self - slice.duration, 0);
    open.push_back(&slice);
  }
}

class Collector {
 public:
  void read(const std::filesystem::path& path) {
    ++file_;
    const std::size_t known = processes_.size();
    const std::string ending = parse_trace(path, [&](Event& event) { take(event, path); });
    if (processes_.size() == known) fail("{} holds no events; did the program run any ops?", path.string());
    const char* const note = ending == "cut"    ? "{} is cut short; this is what comes before the cut"
                             : ending == "full" ? "{} reached its limit, so it lacks the rest of the run"
                             : ending == "unfinished"
                                 ? "{} lacks its last moments: the process was killed, or still runs"
                                 : nullptr;
    if (note != nullptr) trace_.notes.push_back(fmt::format(fmt::runtime(note), path.string()));
  }

  Trace finish(Time from) && {
    trace_.processes.resize(processes_.size());
    for (const auto& [process, index] : processes_)
      trace_.processes[index] = process_names_.contains(process) ? process_names_.at(process) : process.second;
    set_clocks();
    const auto prefix = [&](const Process& process) {
      return processes_.size() < 2 ? std::string() : trace_.processes[processes_.at(process)] + ": ";
    };
    for (const auto& [thread, index] : tracks_) {
      Track& track = trace_.tracks[index];
      track.name = prefix(thread.first) + (thread_names_.contains(thread) ? thread_names_.at(thread) : thread.second);
      for (Slice& slice : track.slices) slice.start -= first_;
      Time cut = from;  // A call that began earlier goes with all its parts.
      for (const Slice& slice : track.slices) {
        if (slice.start < from && trace_.subject(slice).category == "call")
          cut = std::max(cut, slice.start + slice.duration);
      }
      std::erase_if(track.slices, [&](const Slice& slice) { return slice.start < cut; });
      nest(track.slices);
    }
    for (auto& [key, samples] : counters_) {
      for (auto& sample : samples) sample.first -= first_;
      std::ranges::stable_sort(samples, {}, &std::pair<Time, double>::first);
      trace_.counters.push_back({.name = prefix(key.first) + key.second, .samples = std::move(samples)});
    }
    for (const auto& [id, arrow] : arrows_) {
      if (arrow.from_track < 0 || arrow.to_track < 0 || arrow.from - first_ < from) continue;
      trace_.arrows.push_back({arrow.from_track, arrow.from - first_, arrow.to_track, arrow.to - first_});
    }
    trace_.start = from;
    trace_.end = last_ - first_;
    if (from > trace_.end) fail("--from: the trace lasts only {:.3f} seconds", static_cast<double>(trace_.end) / 1e9);
    return std::move(trace_);
  }

 private:
  /// With the number of its file, as the ids of different machines may be equal.
  using Process = std::pair<int, std::string>;
  using Named = std::pair<Process, std::string>;

  /// Puts all times on one clock, and finds the first and the last.
  void set_clocks() {
    const std::vector<ClockShift> shifts = find_clock_shifts(trace_);
    const auto set = [&](Time& time, int process) {
      time = shifts[process](time);
      first_ = std::min(first_, time);
      last_ = std::max(last_, time);
    };
    for (Track& track : trace_.tracks) {
      for (Slice& slice : track.slices) {
        Time end = slice.start + slice.duration;
        set(slice.start, track.process);
        set(end, track.process);
        slice.duration = std::max<Time>(end - slice.start, 0);
      }
    }
    for (auto& [key, samples] : counters_) {
      for (auto& sample : samples) set(sample.first, processes_.at(key.first));
    }
    for (auto& [key, arrow] : arrows_) {
      if (arrow.from_track >= 0) set(arrow.from, processes_.at(key.first));
      if (arrow.to_track >= 0) set(arrow.to, processes_.at(key.first));
    }
  }

  void take(Event& event, const std::filesystem::path& path) {
    const Process process(file_, event.process);
    const Named thread(process, event.thread);
    const std::string& phase = event.phase;
    if (phase == "M") {
      if (event.subject.name == "process_name") process_names_[process] = event.subject.text("name");
      if (event.subject.name == "thread_name") thread_names_[thread] = event.subject.text("name");
      return;
    }
    const bool is_slice = phase == "X" || phase == "i" || phase == "I";
    if (!is_slice && phase != "C" && phase != "s" && phase != "f") return;
    if (!event.time || (phase == "X" && !event.duration)) {
      fail("{}: the event '{}' has no \"{}\"", path.string(), excerpt(event.subject.name), event.time ? "dur" : "ts");
    }
    const Time time = *event.time;
    const Time duration = event.duration.value_or(0);
    processes_.try_emplace(process, static_cast<int>(processes_.size()));

    if (is_slice) {
      const int subject = intern(event.subject);
      trace_.tracks[track_of(thread)].slices.push_back({.start = time, .duration = duration, .subject = subject});
    } else if (phase == "C") {
      counters_[{process, event.subject.name}].emplace_back(time, event.subject.number("value"));
    } else {
      Arrow& arrow = arrows_[{process, event.id}];
      (phase == "s" ? arrow.from_track : arrow.to_track) = track_of(thread);
      (phase == "s" ? arrow.from : arrow.to) = time;
    }
  }

  int track_of(const Named& thread) {
    const auto [entry, is_new] = tracks_.try_emplace(thread, static_cast<int>(trace_.tracks.size()));
    if (is_new) trace_.tracks.emplace_back().process = processes_.at(thread.first);
    return entry->second;
  }

  int intern(Subject& subject) {
    key_.clear();
    const auto add = [&](const std::string& part) {
      key_.append(std::to_string(part.size())).append(":").append(part);
    };
    add(subject.category);
    add(subject.name);
    for (const auto& [name, value] : subject.args) {
      add(name);
      add(value);
    }
    const auto [entry, is_new] = subjects_.try_emplace(key_, static_cast<int>(trace_.subjects.size()));
    if (is_new) trace_.subjects.push_back(std::move(subject));
    return entry->second;
  }

  Trace trace_;
  int file_ = 0;
  Time first_ = std::numeric_limits<Time>::max();
  Time last_ = std::numeric_limits<Time>::min();
  std::map<Process, int> processes_;
  std::map<Process, std::string> process_names_;
  std::map<Named, std::string> thread_names_;
  std::map<Named, int> tracks_;
  std::map<Named, std::vector<std::pair<Time, double>>> counters_;
  std::map<Named, Arrow> arrows_;
  std::unordered_map<std::string, int> subjects_;
  std::string key_;
};

}  // namespace

std::string_view Subject::text(std::string_view key) const {
  const auto found = std::ranges::find(args, key, [](const auto& arg) -> std::string_view { return arg.first; });
  return found == args.end() ? std::string_view() : found->second;
}

double number_in(std::string_view digits) {
  double value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return std::isfinite(value) ? value : 0;
}

Trace read_traces(std::span<const std::filesystem::path> paths, Time from) {
  Collector collector;
  for (const std::filesystem::path& path : paths) collector.read(path);
  return std::move(collector).finish(from);
}

}  // namespace warmfuse::tools
