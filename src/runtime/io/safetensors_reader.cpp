// Reads a safetensors file, or the shards that an index lists.

#include <fcntl.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <array>
#include <memory>
#include <set>
#include <utility>

#include "ir/layout.h"
#include "runtime/io/safetensors.h"
#include "runtime/io/safetensors_index.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "support/file.h"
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

/// An open file, which has yet to show that it is of the format.
class Source {
 public:
  // Opening a pipe would wait for a writer, but for O_NONBLOCK.
  explicit Source(const fs::path& path) : file_(path, O_RDONLY | O_NONBLOCK) {
    const struct stat status = file_.status();
    if (S_ISDIR(status.st_mode)) fail("not a regular file but a folder; name a safetensors file or an index in it");
    if (!S_ISREG(status.st_mode)) fail("not a regular file");
    size_ = status.st_size;
    if (size_ < length_bytes) fail("not a safetensors file: it has only {} bytes", size_);
    file_.read(0, std::as_writable_bytes(std::span(&header_bytes_, 1)));
  }

  /// No text can be taken for a header's length, whose high bytes are 0.
  std::optional<Index> as_index() const {
    if (header_bytes_ <= max_header_bytes || !first_text(start()).starts_with('{')) return std::nullopt;
    if (std::cmp_greater(size_, max_header_bytes))
      fail("not a safetensors file, and as an index of shards it has {} bytes; the most is {}", size_,
           max_header_bytes);
    return parse_index(text_at(0, size_));
  }

  Header header(MetadataCheck check) const {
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
    return parse_header(text_at(length_bytes, data_start() - length_bytes), size_ - data_start(), check);
  }

  Tensor tensor(const Entry& entry) const {
    const StoredType& type = *entry.type;
    // It is mostly copied into a module and dropped, and the pool would then hold a second model for good.
    const runtime::Array array = {
        .dtype = type.dtype,
        .shape = entry.shape,
        .strides = ir::dense_strides(entry.shape),
        .buffer = std::make_shared<exec::Buffer>(exec::Buffer::unpooled(std::max<std::int64_t>(entry.bytes(), 1)))};
    file_.read(data_start() + entry.begin, {array.data(), static_cast<std::size_t>(entry.end - entry.begin)});
    try {
      if (type.convert != nullptr) type.convert(array.data(), entry.shape.numel());
    } catch (const Error& error) {
      fail("tensor '{}' {}", excerpt(entry.name), error.what());
    }
    return runtime::tensor_of(array.on(default_device()));
  }

 private:
  std::int64_t data_start() const { return length_bytes + static_cast<std::int64_t>(header_bytes_); }
  std::string start() const { return text_at(0, std::min<std::int64_t>(size_, 80)); }
  std::string text_at(std::int64_t offset, std::int64_t length) const {
    std::string text(static_cast<std::size_t>(length), '\0');
    file_.read(offset, std::as_writable_bytes(std::span(text)));
    return text;
  }

  File file_;
  std::int64_t size_ = 0;
  std::uint64_t header_bytes_ = 0;
};

/// The system would promise the memory tensor by tensor, and end the process when that ran out.
void check_room(const std::vector<Entry>& entries) {
  struct sysinfo machine = {};
  if (!default_device().is_cpu() || sysinfo(&machine) != 0) return;
  const double memory = static_cast<double>(machine.totalram + machine.totalswap) * machine.mem_unit;
  double bytes = 0;
  for (const Entry& entry : entries) bytes += static_cast<double>(entry.bytes());
  if (bytes > memory) fail("its tensors take {:.0f} bytes, and this machine has {:.0f} bytes of memory", bytes, memory);
}

/// The header of a shard, less the tensors that the index has in another.
Header header_of_shard(const Source& source, const std::string& shard, const Index& index, MetadataCheck check) {
  Header header = source.header(check);
  std::erase_if(header.entries, [&](const Entry& entry) {
    const auto listed = index.shard_of.find(entry.name);
    return listed != index.shard_of.end() && listed->second != shard;
  });
  return header;
}

/// `folder` is that of the path as it was given: in the hub's cache, an index is a link to where its shards are not.
TensorFile read_shards(const fs::path& folder, const Index& index, MetadataCheck check) {
  std::set<std::string> shards;
  for (const auto& [name, shard] : index.shard_of) shards.insert(shard);
  const auto for_each_shard = [&](const auto& visit) {
    for (const std::string& shard : shards) {
      with_context("shard " + excerpt(shard), [&] {
        const Source source(folder / shard);
        visit(source, header_of_shard(source, shard, index, check));
      });
    }
  };

  // All headers come first, so that a fault in the last shard shows before gigabytes have been read.
  std::vector<Entry> entries;
  std::set<std::string> names;
  for_each_shard([&](const Source& /*source*/, const Header& header) {
    for (const Entry& entry : header.entries) {
      if (!names.insert(entry.name).second) fail("tensor '{}' is in another shard too", excerpt(entry.name));
      entries.push_back(entry);
    }
  });
  for (const auto& [name, shard] : index.shard_of) {
    if (!names.contains(name)) fail("shard {} lacks tensor '{}', which the index lists", excerpt(shard), excerpt(name));
  }
  if (shards.empty()) check({});
  check_room(entries);

  TensorFile result = {.metadata = index.metadata};
  for_each_shard([&](const Source& source, Header header) {
    result.metadata.merge(header.metadata);
    for (const Entry& entry : header.entries) result.tensors.emplace_back(entry.name, source.tensor(entry));
  });
  return result;
}

TensorFile read_file(const fs::path& path, MetadataCheck check) {
  const Source source(path);
  if (const std::optional<Index> index = source.as_index()) return read_shards(path.parent_path(), *index, check);
  Header header = source.header(check);
  check_room(header.entries);
  TensorFile result = {.metadata = std::move(header.metadata)};
  for (const Entry& entry : header.entries) result.tensors.emplace_back(entry.name, source.tensor(entry));
  return result;
}

}  // namespace

TensorFile load(std::string_view call, const fs::path& path, MetadataCheck check) {
  std::optional<TensorFile> result;
  with_context(fmt::format("{}: {}", call, path.string()), [&] { result.emplace(read_file(path, check)); });
  return std::move(result).value();
}

Metadata load_metadata(std::string_view call, const fs::path& path) {
  Metadata metadata;
  with_context(fmt::format("{}: {}", call, path.string()),
               [&] { metadata = Source(path).header([](const Metadata& /*any*/) {}).metadata; });
  return metadata;
}

}  // namespace warmfuse::safetensors
