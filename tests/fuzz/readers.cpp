#include "fuzz/readers.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "cache/disk_entry.h"
#include "passes/pipeline.h"
#include "support/error.h"
#include "support/settings.h"
#include "support/text.h"
#include "temporary_folder.h"
#include "tools/profile/report.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::fuzz {
namespace {

namespace fs = std::filesystem;
using Inputs = std::vector<std::string>;

void require(bool holds, std::string_view what) {
  if (!holds) throw std::logic_error(std::string(what));
}

/// Whether `action` succeeds. If not, it must say why in one short line that mentions `subject`.
bool accepts(std::string_view subject, const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    const std::string message = error.what();
    require(message.size() < 2000 && printable(message) == message, "unreadable refusal: " + excerpt(message));
    require(message.find(subject) != std::string::npos, "vague refusal: " + message);
    return false;
  }
}

/// A private file in memory, which holds `bytes` until the next call.
std::string file_of(std::string_view bytes) {
  static const int descriptor = memfd_create("input", 0);
  require(fchmod(descriptor, S_IRUSR | S_IWUSR) == 0 && ftruncate(descriptor, std::ssize(bytes)) == 0 &&
              pwrite(descriptor, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "cannot write the input");
  return "/proc/self/fd/" + std::to_string(descriptor);
}

std::string written_by(const std::function<void(const fs::path&)>& write) {
  const TemporaryFolder folder;
  write(folder / "file");
  return read_bytes(folder / "file");
}

// Safetensors files.

/// A header that grows or shrinks would not match its length. So an input may also be a header, a line end and the
/// data.
std::string framed(std::string_view input) {
  const std::uint64_t length = input.find('\n');
  if (!input.starts_with("{\"") || length == std::string_view::npos) return std::string(input);
  std::string bytes(sizeof length, '\0');
  std::memcpy(bytes.data(), &length, sizeof length);
  return bytes.append(input.substr(0, length)).append(input.substr(length + 1));
}

Inputs in_both_forms(const TensorFile& file) {
  const std::string bytes = written_by([&](const fs::path& path) { save_safetensors(path, file); });
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  return {bytes, bytes.substr(sizeof length).insert(length, "\n")};
}

std::string elements_of(const Tensor& tensor) {
  std::string bytes(tensor.numel() * size_of(tensor.dtype()), '\0');
  tensor.read(tensor.dtype(), std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

Inputs tensor_files() {
  TensorFile file = {.tensors = {{"none", zeros({2, 0})}, {"one", tensor({1.5}, {})}}, .metadata = {{"k", "\"ü\""}}};
  using enum DType;
  for (const DType dtype : {Bool, UInt8, Int32, Int64, Float16, BFloat16, Float32})
    file.tensors.emplace_back(name_of(dtype), eye(1, 2, dtype));
  return in_both_forms(file);
}

bool read_tensor_file(std::string_view input) {
  const std::string bytes = framed(input);
  const std::string path = file_of(bytes);
  return accepts(path, [&] {
    const TensorFile file = load_safetensors(path);
    std::uint64_t length = 0;
    std::memcpy(&length, bytes.data(), sizeof length);
    const auto header = nlohmann::json::parse(bytes.substr(sizeof length, length));
    std::string_view data = std::string_view(bytes).substr(sizeof length + length);
    std::set<std::string> names;
    for (const auto& [name, tensor] : file.tensors) {
      require(names.insert(name).second, "a name comes twice");
      const auto [begin, end] = header.at(name).at("data_offsets").get<std::array<std::size_t, 2>>();
      const std::string elements = elements_of(tensor);
      const bool is_widened = elements.size() > end - begin;
      require(is_widened || data.starts_with(elements), "a tensor is not the file's data");
      data.remove_prefix(end - begin);
    }
    require(data.empty(), "some of the file's data is in no tensor");
  });
}

// Checkpoints.

struct Trainee {
  nn::Linear model{2, 1};
  optim::SGD optimizer{model.parameters(), {.lr = 0.5, .momentum = 0.25}};

  std::string state() const {
    std::string bytes;
    for (const NamedTensors& part : {model.state_dict(), optimizer.state_dict()}) {
      for (const auto& [name, tensor] : part) bytes += elements_of(tensor);
    }
    return bytes;
  }
};

/// Without the checksum, changes reach the checks that lie behind it.
Inputs checkpoints() {
  manual_seed(0);
  const Trainee saved;
  TensorFile file = load_safetensors(file_of(
      written_by([&](const fs::path& path) { save_checkpoint(path, saved.model, saved.optimizer, {{"step", "7"}}); })));
  const std::string sealed = in_both_forms(file)[1];
  file.metadata.erase("warmfuse.checksum");
  return {sealed, in_both_forms(file)[1]};
}

bool read_checkpoint(std::string_view input) {
  static auto* const trainee = new Trainee;
  static std::string state = trainee->state();
  const std::string path = file_of(framed(input));
  const RandomState random = get_rng_state();
  const bool accepted = accepts(path, [&] { load_checkpoint(path, trainee->model, trainee->optimizer); });
  require(accepted || get_rng_state() == random, "a refused checkpoint changed the generator");
  const std::string before = std::exchange(state, trainee->state());
  require(accepted || state == before, "a refused checkpoint was loaded in part");
  return accepted;
}

// Entries of the disk cache. Their payload is machine code, and as trusted as the program itself.

constexpr cache::Key entry_key = {.low = 1, .high = 2};

std::string entry_of(std::string_view name, std::string_view payload) {
  return written_by([&](const fs::path& path) { cache::write_entry(path, entry_key, name, payload); });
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
  const std::string recorded = written_by([&](const fs::path& path) {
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
  const std::array paths = {fs::path(file_of(input))};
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

std::span<const Reader> readers() {
  static constexpr std::array all = {
      Reader{"safetensors", tensor_files, read_tensor_file}, Reader{"checkpoint", checkpoints, read_checkpoint},
      Reader{"cache_entry", cache_entries, read_cache_entry}, Reader{"trace", traces, read_trace},
      Reader{"settings", environments, read_environment}};
  return all;
}

}  // namespace warmfuse::fuzz
