#include "support/trace_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <span>
#include <system_error>

#include "support/settings.h"

namespace warmfuse::trace {
namespace {

namespace fs = std::filesystem;

// Writing this much takes some tens of microseconds, which is all that a traced step should notice.
constexpr std::size_t buffer_bytes = 64 << 10;
constexpr Time longest_silence = 200'000'000;

// The endings are equally long, so that each overwrites the one before.
constexpr std::string_view unfinished = "\n],\"otherData\":{\"end\":\"unfinished\"}}\n";
constexpr std::string_view finished = "\n],\"otherData\":{\"end\":\"finished\"  }}\n";
constexpr std::string_view full = "\n],\"otherData\":{\"end\":\"full\"      }}\n";
static_assert(unfinished.size() == finished.size() && full.size() == finished.size());

/// "trace.json" and "7" give "trace.7.json".
fs::path tagged(fs::path path, const std::string& tag) {
  return path.replace_filename(path.stem().string() + '.' + tag + path.extension().string());
}

std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

}  // namespace

TraceFile::TraceFile(const fs::path& path, std::int64_t limit_bytes, bool beside) : limit_(limit_bytes) {
  const std::optional<int> rank = settings().rank;
  const fs::path wanted = rank.value_or(0) == 0 ? path : tagged(path, fmt::format("rank{}", *rank));
  if ((beside || !claim(wanted)) && !claim(tagged(wanted, std::to_string(getpid())))) {
    throw std::system_error(EBUSY, std::generic_category());
  }
  buffer_ = fmt::format(R"({{"traceEvents":[{}{{"ph":"M","name":"process_name","pid":{},)", '\n', getpid());
  const std::string name = rank ? fmt::format("rank {}", *rank) : program_invocation_short_name;
  buffer_ += fmt::format(R"("args":{{{}}}}})", Args().add("name", name).json());
  file_->write_at(0, bytes_of(buffer_ + std::string(unfinished)));
  written_ = std::ssize(buffer_);
  written_at_ = now();
  buffer_.clear();
}

bool TraceFile::claim(const fs::path& path) {
  constexpr mode_t anyone = 0666;
  file_.emplace(path, O_WRONLY | O_CREAT | O_NONBLOCK, anyone);  // Opening a pipe would otherwise wait for a reader.
  if (S_ISREG(file_->status().st_mode)) {
    if (!file_->try_lock()) return false;
    file_->resize(0);
  }
  path_ = path;
  return true;
}

bool TraceFile::changes(std::string_view counter, std::int64_t value) {
  const auto found = counters_.find(counter);
  if (found == counters_.end()) return counters_.emplace(counter, value).second;
  return std::exchange(found->second, value) != value;
}

void TraceFile::add(std::string_view event, Time time) {
  if (!is_open()) return;
  constexpr std::string_view separator = ",\n";
  if (std::cmp_greater(written_ + buffer_.size() + separator.size() + event.size() + full.size(), limit_)) {
    trouble_ = fmt::format(
        "the trace {} is full, and later events are dropped; WARMFUSE_TRACE_MB or max_bytes raises the limit",
        path_.string());
    write(full);
    ended_ = true;
    return;
  }
  buffer_.append(separator).append(event);
  if (buffer_.size() >= buffer_bytes || time - written_at_ > longest_silence) write(unfinished);
}

void TraceFile::finish() {
  if (is_open()) write(finished);
  file_.reset();
}

void TraceFile::write(std::string_view ending) {
  const std::int64_t events = std::ssize(buffer_);
  try {
    file_->write_at(written_, bytes_of(buffer_.append(ending)));
    written_ += events;
  } catch (const std::system_error& error) {
    trouble_ = fmt::format("the trace {} ends here: {}", path_.string(), error.code().message());
    try {  // The last ending had room, so this one should too.
      file_->resize(written_ + std::ssize(full));
      file_->write_at(written_, bytes_of(full));
    } catch (const std::system_error&) {
      trouble_ += "; its end is damaged";
    }
    ended_ = true;
  }
  buffer_.clear();
  written_at_ = now();
}

}  // namespace warmfuse::trace
