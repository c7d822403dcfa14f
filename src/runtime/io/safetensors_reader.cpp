#include "runtime/io/safetensors_reader.h"

#include <fcntl.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "jit/cpu/thread_pool.h"
#include "runtime/io/safetensors.h"
#include "runtime/record/recorder.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/text.h"

namespace warmfuse::safetensors {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t length_bytes = 8;

/// Skips a byte-order mark and white space.
std::string_view first_text(std::string_view bytes) {
  return bytes.substr(std::min(bytes.find_first_not_of("\xEF\xBB\xBF \t\r\n"), bytes.size()));
}

/// Throws if `start` begins something that people take for a model's weights, and says what that is.
void refuse_lookalike(std::string_view start) {
  constexpr std::string_view convert = "load it with torch.load, and save it with safetensors.torch.save_file";
  constexpr std::string_view download = "download the file again, by its direct link";
  struct Lookalike {
    std::string_view start;
    std::string_view what;
    std::string_view remedy;
  };
  constexpr auto lookalikes = std::to_array<Lookalike>({
      {"version https://git-lfs", "a Git LFS pointer", "fetch the file with `git lfs pull`"},
      {"/annex/objects/", "a git-annex pointer", "fetch the file with `git annex get`"},
      {"PK\x03\x04", "a zip archive, as torch.save writes", convert},
      {"\x80\x02", "a pickle, as torch.save once wrote", convert},
      {"\x80\x03", "a pickle", convert},
      {"\x80\x04", "a pickle", convert},
      {"\x80\x05", "a pickle", convert},
      {"<", "an HTML or XML page", download},
      {"\x1F\x8B", "compressed with gzip", "unpack it first"},
      {"GGUF", "a GGUF file", "use the model's safetensors files"},
      {"\x89HDF", "an HDF5 file", "use the model's safetensors files"},
      {"\x93NUMPY", "a NumPy array", "load it with numpy.load"},
      {"\xFF\xFE", "text in UTF-16", "an index of shards must be UTF-8"},
      {"\xFE\xFF", "text in UTF-16", "an index of shards must be UTF-8"},
  });
  for (const Lookalike& known : lookalikes) {
    if (first_text(start).starts_with(known.start))
      fail("not a safetensors file: it is {}; {}", known.what, known.remedy);
  }
}

/// The system would promise the memory tensor by tensor, and end the process when that ran out.
void check_room(double bytes) {
  struct sysinfo machine = {};
  if (!default_device().is_cpu() || sysinfo(&machine) != 0) return;
  const double memory = static_cast<double>(machine.totalram + machine.totalswap) * machine.mem_unit;
  if (bytes > memory) fail("its tensors take {:.0f} bytes, and this machine has {:.0f} bytes of memory", bytes, memory);
}

}  // namespace

// Opening a pipe would wait for a writer, but for O_NONBLOCK.
Source::Source(const fs::path& path) : file_(path, O_RDONLY | O_NONBLOCK) {
  const struct stat status = file_.status();
  if (S_ISDIR(status.st_mode))
    fail("not a regular file but a folder, with no checkpoint; name a safetensors file or an index in it");
  if (!S_ISREG(status.st_mode)) fail("not a regular file");
  size_ = status.st_size;
  if (size_ < length_bytes) fail("not a safetensors file: it has only {} bytes", size_);
  file_.read(0, std::as_writable_bytes(std::span(&header_bytes_, 1)));
}

bool Source::is_replaced_at(const fs::path& path) const {
  struct stat named = {};
  return ::stat(path.c_str(), &named) == 0 && named.st_ino != file_.status().st_ino;
}

// No text can be taken for a header's length, whose high bytes are 0.
std::optional<Index> Source::as_index() const {
  if (header_bytes_ <= max_header_bytes || !first_text(start()).starts_with('{')) return std::nullopt;
  if (std::cmp_greater(size_, max_header_bytes))
    fail("not a safetensors file, and as an index of shards it has {} bytes; the most is {}", size_, max_header_bytes);
  return parse_index(text_at(0, size_));
}

Header Source::header(MetadataCheck check) const {
  const std::string bytes = start();
  if (header_bytes_ > max_header_bytes || bytes[length_bytes] != '{') refuse_lookalike(bytes);
  if (header_bytes_ >> 32 != 0)
    fail("not a safetensors file, nor an index of shards: it starts with '{}'", printable(bytes));
  if (header_bytes_ > max_header_bytes) {
    fail("its header has a length of {}, and the most is {}", header_bytes_, max_header_bytes);
  }
  if (data_start() > size_) {
    fail("the file is cut short: its header takes {} bytes, but only {} follow", header_bytes_, size_ - length_bytes);
  }
  return parse_header(text_at(length_bytes, data_start() - length_bytes), data_bytes(), check);
}

// From the system's cache, the time goes into the copy and the first touch of each page. The threads share that.
void Source::read_data(std::int64_t offset, std::span<std::byte> bytes) const {
  constexpr std::int64_t piece = 2 << 20;
  exec::cpu::parallel_for(divide_up(std::ssize(bytes), piece), [&](std::int64_t i) {
    const std::int64_t first = i * piece;
    file_.read(data_start() + offset + first, bytes.subspan(first, std::min(piece, std::ssize(bytes) - first)));
  });
}

std::int64_t Source::data_start() const { return length_bytes + static_cast<std::int64_t>(header_bytes_); }

std::string Source::start() const { return text_at(0, std::min<std::int64_t>(size_, 80)); }

std::string Source::text_at(std::int64_t offset, std::int64_t length) const {
  std::string text(static_cast<std::size_t>(length), '\0');
  file_.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void DataFile::explain(FunctionRef<void()> action) const {
  shard.empty() ? action() : with_context("shard " + excerpt(shard), action);
}

void Stored::read(const Box& box, std::byte* to) const {
  file->explain([&] {
    std::byte* next = to;
    for_each_run(shape, box, [&](std::int64_t first, std::int64_t count) {
      file->source.read_data(begin + first * type->bytes, {next, static_cast<std::size_t>(count * type->bytes)});
      next += count * type->bytes;
    });
    try {
      if (type->convert != nullptr) type->convert(to, box.shape.numel());
    } catch (const Error& error) {
      fail("tensor '{}' {}", excerpt(name), error.what());
    }
  });
}

Tensor Stored::tensor(const Box& box) const {
  const std::int64_t size = box.shape.numel() * size_of(type->dtype);
  check_room(static_cast<double>(size));
  const runtime::Array array = array_in(passing_memory(size), type->dtype, box.shape);
  read(box, array.data());
  return runtime::tensor_of(array.on(default_device()));
}

Reader::Reader(fs::path path, MetadataCheck check) {
  if (std::error_code unknown; exists(path / folder_index, unknown) && !path.empty()) path /= folder_index;
  while (true) {
    try {
      open(path, check);
      return;
    } catch (const Error&) {
      // A save may have replaced the index and removed its shards, since that was read.
      if (files_.empty() || !files_.front().source.is_replaced_at(path)) throw;
    }
    tensors.clear();
    files_.clear();
  }
}

void Reader::open(const fs::path& path, MetadataCheck check) {
  const DataFile& file = files_.emplace_back(path);
  // The folder is that of the path as it was given: in the hub's cache, an index is a link to where its shards are not.
  if (const std::optional<Index> index = file.source.as_index()) {
    open_shards(path.parent_path(), *index, check);
    return;
  }
  Header header = file.source.header(check);
  metadata = std::move(header.metadata);
  for (Entry& entry : header.entries) tensors.push_back({std::move(entry), &file});
}

void Reader::open_shards(const fs::path& folder, const Index& index, MetadataCheck check) {
  std::set<std::string> shards;
  for (const auto& [name, shard] : index.shard_of) shards.insert(shard);
  metadata = index.metadata;
  std::set<std::string> names;
  for (const std::string& shard : shards) {
    with_context("shard " + excerpt(shard), [&] {
      DataFile& file = files_.emplace_back(folder / shard);
      Header header = file.source.header(check);
      file.shard = shard;
      file.metadata = header.metadata;
      metadata.merge(header.metadata);
      for (Entry& entry : header.entries) {
        const auto listed = index.shard_of.find(entry.name);
        if (listed != index.shard_of.end() && listed->second != shard) continue;
        if (!names.insert(entry.name).second) fail("tensor '{}' is in another shard too", excerpt(entry.name));
        tensors.push_back({std::move(entry), &file});
      }
    });
  }
  for (const auto& [name, shard] : index.shard_of) {
    if (!names.contains(name)) fail("shard {} lacks tensor '{}', which the index lists", excerpt(shard), excerpt(name));
  }
  if (shards.empty()) check({});
}

Metadata load_metadata(std::string_view call, const fs::path& path) {
  Metadata metadata;
  with_context(fmt::format("{}: {}", call, path.string()),
               [&] { metadata = Reader(path, [](const Metadata& /*any*/) {}).metadata; });
  return metadata;
}

}  // namespace warmfuse::safetensors

warmfuse::TensorFile warmfuse::load_safetensors(const std::filesystem::path& path) {
  using namespace safetensors;
  TensorFile file;
  with_context("load_safetensors: " + path.string(), [&] {
    Reader reader(path, [](const Metadata& /*any*/) {});
    double bytes = 0;
    for (const Stored& stored : reader.tensors) bytes += static_cast<double>(stored.bytes());
    check_room(bytes);
    file.metadata = std::move(reader.metadata);
    for (const Stored& stored : reader.tensors)
      file.tensors.emplace_back(stored.name, stored.tensor(Box::all_of(stored.shape)));
  });
  return file;
}
