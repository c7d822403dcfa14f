#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace warmfuse::tools {

/// Nanoseconds.
using Time = std::int64_t;

/// 0 unless `digits` start with a finite number.
double number_in(std::string_view digits);

/// What an event says, apart from when and where. A long run repeats few of these.
struct Subject {
  std::string category;
  std::string name;
  std::vector<std::pair<std::string, std::string>> args;

  /// Empty, or 0, if it has none.
  std::string_view text(std::string_view key) const;
  double number(std::string_view key) const { return number_in(text(key)); }
  /// Whether it is a compiled call, an eager op or a backward pass.
  bool is_call() const { return category == "call" || (category == "autograd" && name == "backward"); }
  /// Whether it says why a core was built, or a body recorded again.
  bool is_miss() const { return category == "cache" && !text("reason").empty(); }
};

/// A span, or with no duration a moment.
struct Slice {
  Time start = 0;
  Time duration = 0;
  /// What the slices inside it leave of its duration.
  Time self = 0;
  int subject = 0;
  int depth = 0;
};

struct Track {
  std::string name;
  int process = 0;
  /// By start, each before those inside it.
  std::vector<Slice> slices;
};

struct Counter {
  std::string name;
  std::vector<std::pair<Time, double>> samples;
};

struct Arrow {
  int from_track = -1;
  Time from = 0;
  int to_track = -1;
  Time to = 0;
};

/// One or more trace files, with times counted from their first event. Those of a job's ranks are on one clock.
struct Trace {
  /// Their names, such as "rank 0".
  std::vector<std::string> processes;
  std::vector<Subject> subjects;
  std::vector<Track> tracks;
  std::vector<Counter> counters;
  std::vector<Arrow> arrows;
  Time start = 0;
  Time end = 0;
  /// What a reader should know, such as that a file ends early.
  std::vector<std::string> notes;

  const Subject& subject(const Slice& slice) const { return subjects[static_cast<std::size_t>(slice.subject)]; }
};

/// Reads Chrome traces, and leaves out what began before `from`. "-" is standard input. A file that is cut short
/// gives what it has, and any other fault is an Error that names the file.
Trace read_traces(std::span<const std::filesystem::path> paths, Time from = 0);

}  // namespace warmfuse::tools
