// What warmfuse writes for itself, and its settings.

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "cache/disk_entry.h"
#include "fuzz/checks.h"
#include "fuzz/mutations.h"
#include "fuzz/readers.h"
#include "passes/pipeline.h"
#include "support/settings.h"
#include "tools/profile/report.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::fuzz {
namespace {

// Entries of the disk cache. Their payload is machine code, and as trusted as the program itself.

constexpr cache::Key entry_key = {.low = 1, .high = 2};

std::string entry_of(std::string_view name, std::string_view payload) {
  return written_by([&](const std::filesystem::path& path) { cache::write_entry(path, entry_key, name, payload); });
}

Inputs cache_entries() { return {entry_of("", ""), entry_of("add", std::string_view("\177ELF\0code", 9))}; }

bool read_cache_entry(std::string_view input) {
  const cache::Entry entry = cache::read_entry(File(file_of(input), O_RDONLY), entry_key);
  require(entry.fault.empty() ? entry_of(entry.name, entry.payload) == input : entry.payload.empty(),
          "a damaged entry gave a payload");
  return entry.fault.empty();
}

// Traces.

Inputs traces() {
  const nn::Linear layer(2, 2);
  const auto step = jit("step", [&](const Tensor& x) { return layer(x).sum(); });
  const Tensor x = ones({1, 2});
  step(x);
  const std::string recorded = written_by([&](const std::filesystem::path& path) {
    const Profiler profiler(path);
    step(x);
  });
  return {recorded, R"([{"ph":"M","pid":1,"tid":2,"name":"thread_name","args":{"name":"main"}},
{"ph":"X","cat":"call","name":"f","pid":1,"tid":2,"ts":1,"dur":9.5},
{"ph":"X","cat":"instruction","name":"mul","pid":1,"tid":2,"ts":2,"dur":3,
 "args":{"flops":8,"flops in a.0.b":6,"bytes":16,"module":"a.0","role":"optimizer","shapes":"[2]"}},
{"ph":"i","cat":"cache","name":"miss","pid":1,"tid":2,"ts":6,"args":{"function":"f","reason":"new","ms":0.004}},
{"ph":"C","name":"memory","pid":3,"ts":4,"args":{"value":1e6}},
{"ph":"s","id":5,"pid":1,"tid":2,"ts":3},{"ph":"f","id":5,"pid":1,"tid":4,"ts":8}])"};
}

void check_page(const std::string& page) {
  const std::size_t start = page.find(R"({"title":"a title")");
  require(nlohmann::json::accept(page.substr(start, page.find('<', start) - start)), "the page's data is not JSON");
}

bool read_trace(std::string_view input) {
  const std::array paths = {std::filesystem::path(file_of(input))};
  tools::Trace trace;
  if (!accepts(paths[0].string(), [&] { trace = tools::read_traces(paths); })) return false;
  return accepts("the trace", [&] {
    const tools::ReportOptions options = {.modules = {.merge_layers = input.size() % 2 == 0}};
    const tools::Report report = make_report(trace, options);
    for (const tools::Table& table : report.tables)
      require(to_text(table, SIZE_MAX).find('\033') == std::string::npos, "a table has an escape code");
    check_page(make_page("a title", trace, report, options));
  });
}

// Settings, one variable to a line.

Inputs environments() {
  return {"WARMFUSE_NUM_THREADS=2\nWARMFUSE_CPU=avx2\nWARMFUSE_CORE_CACHE_MB=5\nWARMFUSE_DEVICE=cuda:1\nHOME=/h",
          "WARMFUSE_LOG=info,passes=debug\nWARMFUSE_DISABLE_PASSES=fuse_attention, chain_rows\nWARMFUSE_CHECK=1",
          "WARMFUSE_TRACE=t.json\nWARMFUSE_TRACE_MB=1\nWARMFUSE_GUARD_PAGES=end\nXDG_CACHE_HOME=/c",
          "RANK=1\nWORLD_SIZE=4\nMPI_LOCALNRANKS=2\nWARMFUSE_TIMEOUT_S=9\nWARMFUSE_DISK_CACHE_MB=0"};
}

bool read_environment(std::string_view input) {
  std::string text(input);
  std::vector<char*> variables = {text.data()};
  for (char& c : text) {
    if (c != '\n') continue;
    c = '\0';
    variables.push_back(&c + 1);
  }
  variables.push_back(nullptr);
  // setenv would keep each value for good.
  const std::shared_ptr<char*> real(std::exchange(environ, variables.data()), [](char** old) { environ = old; });
  Settings read;
  if (!accepts("WARMFUSE_", [&] { read = read_settings(); })) return false;
  require(read.num_threads.value_or(1) > 0 && read.ranks > 0 && read.local_ranks > 0 && read.timeout_seconds > 0 &&
              read.trace_bytes > 0 && read.core_cache_bytes >= 0 && read.disk_cache_bytes >= 0,
          "a setting is out of range");
  if (read.device >= 0) Device::cuda(read.device);
  return accepts("pass", [&] { passes::disabled_passes(read.disable_passes); });
}

}  // namespace

std::vector<Reader> own_readers() {
  return {{.name = "cache_entry", .seeds = cache_entries, .read = read_cache_entry},
          {.name = "trace", .seeds = traces, .read = read_trace, .mutate = mutated_json},
          {.name = "settings", .seeds = environments, .read = read_environment}};
}

}  // namespace warmfuse::fuzz
