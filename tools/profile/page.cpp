// Hands a trace and its report to the scripts in tools/page, as JSON inside the page.

#include <fmt/ranges.h>

#include <algorithm>

#include "support/text.h"
#include "tools/profile/report.h"

namespace warmfuse::tools {
namespace {

constexpr std::string_view page_template =
#include "page.inc"
    ;
constexpr std::string_view data_marker = "{\"data\":\"goes here\"}";

// These keep a page to a few megabytes.
constexpr std::size_t most_slices = 100'000;
constexpr std::size_t most_samples = 4000;
constexpr std::size_t most_rows = 2000;

std::string json_string(std::string_view text) {
  std::string json;
  append_json_string(json, text);
  return json;
}

template <class Range, class Convert>
std::string array(const Range& items, const Convert& convert) {
  std::string json = "[";
  for (const auto& item : items) json.append(json.size() > 1 ? "," : "").append(convert(item));
  return json + ']';
}

std::string strings(const std::vector<std::string>& texts) {
  return array(texts, [](const std::string& text) { return json_string(printable(text)); });
}

/// Of too many slices, the page keeps the longest, which give the outline of the run, and all of its last part.
struct Selection {
  Time longer_than = -1;
  Time whole_from = 0;

  explicit Selection(const Trace& trace) {
    std::vector<Time> durations;
    std::vector<Time> starts;
    for (const Track& track : trace.tracks) {
      for (const Slice& slice : track.slices) {
        durations.push_back(slice.duration);
        starts.push_back(slice.start);
      }
    }
    if (starts.size() <= most_slices) return;
    const auto threshold = [](std::vector<Time>& values) {
      std::ranges::nth_element(values, values.begin() + most_slices / 2, std::greater());
      return values[most_slices / 2];
    };
    longer_than = threshold(durations);
    whole_from = threshold(starts) + 1;
  }

  bool has(const Slice& slice) const { return slice.duration > longer_than || slice.start >= whole_from; }
};

/// The "tracks" and the "subjects" that their slices refer to.
std::string timeline(const Trace& trace, const Selection& selection) {
  std::vector<int> numbers(trace.subjects.size(), -1);
  std::vector<const Subject*> subjects;
  const std::string tracks = array(trace.tracks, [&](const Track& track) {
    std::vector<Time> fields;
    for (const Slice& slice : track.slices) {
      if (!selection.has(slice) && !trace.subject(slice).is_miss()) continue;
      int& number = numbers[slice.subject];
      if (number < 0) {
        number = static_cast<int>(subjects.size());
        subjects.push_back(&trace.subject(slice));
      }
      fields.insert(fields.end(), {slice.start, slice.duration, slice.depth, number});
    }
    return fmt::format(R"({{"name":{},"slices":[{}]}})", json_string(track.name), fmt::join(fields, ","));
  });
  return fmt::format(R"("tracks":{},"subjects":{})", tracks, array(subjects, [](const Subject* subject) {
                       const auto pair = [](const auto& arg) { return strings({arg.first, arg.second}); };
                       return fmt::format(R"({{"category":{},"name":{},"args":{}}})", json_string(subject->category),
                                          json_string(printable(subject->name)), array(subject->args, pair));
                     }));
}

/// Of too many samples, the lowest and the highest of each stretch stay, so that no peak is lost.
std::string counter_json(const Counter& counter) {
  using Sample = std::pair<Time, double>;
  const std::span<const Sample> all = counter.samples;
  const std::size_t stretch = all.size() / (most_samples / 2) + 1;
  std::vector<Sample> kept;
  for (std::size_t first = 0; first < all.size(); first += stretch) {
    const auto part = all.subspan(first, std::min(stretch, all.size() - first));
    const auto [low, high] = std::ranges::minmax_element(part, {}, &Sample::second);
    kept.push_back(*std::min(low, high));
    if (low != high) kept.push_back(*std::max(low, high));
  }
  if (kept.back() != all.back()) kept.push_back(all.back());
  return fmt::format(R"({{"name":{},"samples":{}}})", json_string(counter.name), array(kept, [](const Sample& sample) {
                       return fmt::format("[{},{}]", sample.first, sample.second);
                     }));
}

std::string table_json(const Table& table) {
  return fmt::format(R"({{"title":{},"columns":{},"figures":{},"count":{},"rows":{}}})", json_string(table.title),
                     strings(table.columns), table.figures, table.rows.size(),
                     array(std::span(table.rows).first(std::min(table.rows.size(), most_rows)), strings));
}

}  // namespace

std::string make_page(const std::string& title, const Trace& trace, const Report& report,
                      const ReportOptions& options) {
  const Selection selection(trace);
  std::vector<Arrow> arrows = trace.arrows;
  std::erase_if(arrows, [&](const Arrow& arrow) { return arrow.from < selection.whole_from; });
  const auto arrow_json = [](const Arrow& arrow) {
    return fmt::format("[{},{},{},{}]", arrow.from_track, arrow.from, arrow.to_track, arrow.to);
  };
  const auto kernel_json = [](const Work& work) {
    constexpr double most = 1e300;  // JSON has no infinity.
    return fmt::format(R"({{"labels":{},"runs":{},"time":{},"flops":{},"bytes":{}}})", strings(work.labels), work.runs,
                       work.time, std::clamp(work.flops, 0.0, most), std::clamp(work.bytes, 0.0, most));
  };
  const std::string data = fmt::format(
      R"({{"title":{},"summary":{},"start":{},"end":{},"wholeFrom":{},"peakGflops":{},"peakGbps":{},{},)"
      R"("arrows":{},"counters":{},"kernels":{},"tables":{}}})",
      json_string(title), strings(report.summary), trace.start, trace.end, selection.whole_from, options.peak_gflops,
      options.peak_gbps, timeline(trace, selection), array(arrows, arrow_json), array(trace.counters, counter_json),
      array(report.kernels, kernel_json), array(report.tables, table_json));

  const std::size_t place = page_template.find(data_marker);
  std::string page(page_template.substr(0, place));
  for (const char c : data) {
    if (c == '<') {
      page += "\\u003c";  // Only this character could end the element that holds the data.
    } else {
      page += c;
    }
  }
  return page.append(page_template.substr(place + data_marker.size()));
}

}  // namespace warmfuse::tools
