#include <fmt/ranges.h>

#include <system_error>

#include "support/error.h"
#include "support/file.h"
#include "support/text.h"
#include "tools/commands.h"

namespace warmfuse::tools {
namespace {

void write_page(const std::filesystem::path& path, const std::string& page) {
  try {
    // Publishing would put a file in the place of a device or a pipe.
    if (exists(path) && !is_regular_file(path)) fail("--html: {} is not a file", path.string());
    PendingFile file(path);
    file.write(std::as_bytes(std::span(page)));
    file.publish();
  } catch (const std::system_error& error) {
    fail("--html: cannot write {}: {}", path.string(), error.code().message());
  }
}

}  // namespace

void profile(const ProfileOptions& options) {
  std::vector<std::string> names;
  for (const std::filesystem::path& path : options.traces) {
    names.push_back(path.filename());
    if (std::error_code ignored; equivalent(path, options.html, ignored)) {
      fail("--html: the page would replace the trace {}", path.string());
    }
  }
  // A mistaken `--html a.json b.json` must not cost a trace either.
  if (options.html.extension() == ".json") fail("--html: {} is not a name for a page", options.html.string());

  const Trace trace = read_traces(options.traces, static_cast<Time>(options.from * 1e9));
  const Report report = make_report(trace, options.report);
  for (const std::string& line : report.summary) fmt::print("{}\n", printable(line));
  for (const Table& table : report.tables) fmt::print("\n{}", to_text(table, options.top > 0 ? options.top : SIZE_MAX));
  if (options.html.empty()) return;
  write_page(options.html, make_page(fmt::to_string(fmt::join(names, ", ")), trace, report, options.report));
}

}  // namespace warmfuse::tools
