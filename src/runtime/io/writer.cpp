#include "runtime/io/writer.h"

#include <fcntl.h>

#include <algorithm>
#include <sstream>

#include "runtime/io/checksum.h"
#include "runtime/io/folder.h"
#include "runtime/io/format.h"
#include "support/error.h"

namespace warmfuse::checkpoints {
namespace {

namespace fs = std::filesystem;
using safetensors::Entry;
using safetensors::Metadata;

/// From here on, one writer would keep the other ranks waiting for seconds.
constexpr std::int64_t large_checkpoint_bytes = std::int64_t{1} << 30;

/// Writes this member's file of `files`. Its header holds hashes of the data, so it is written again at the end:
/// `seal` gives the metadata for the digests, at the same length whatever they are.
template <class Output>
void write_sealed(const Save& save, const std::vector<PlannedFile>& files, const PlannedFile& own, const Output& output,
                  const std::vector<std::int64_t>& ends, std::uint64_t seed,
                  FunctionRef<Metadata(const std::vector<Digest>&)> seal) {
  const auto write_header = [&](const std::vector<Digest>& hashes) {
    const std::string header = make_header(own.entries, seal(hashes));
    output.write_at(0, std::as_bytes(std::span(header)));
    return std::ssize(header);
  };
  Digests digests(ends, seed);
  std::optional<std::int64_t> offset;
  save.contents.stream(save.team, files, [&](std::span<const std::byte> bytes) {
    if (!offset) offset = write_header(std::vector<Digest>(ends.size()));
    output.write_at(*offset, bytes);
    *offset += std::ssize(bytes);
    digests.add(bytes);
  });
  write_header(digests.done());
}

void write_single_files(const Save& save) {
  std::vector<PlannedFile> files;
  std::optional<PendingFile> output;
  save.team.together([&] {
    for (const int writer : save.writers) files.push_back(save.contents.whole_file(writer));
    if (std::ranges::count(save.writers, save.team.own()) == 0) return;
    if (exists(save.path) && !is_regular_file(save.path)) fail("not a regular file");
    output.emplace(save.path).remove_abandoned();
  });
  save.team.together([&] {
    if (!output) return save.contents.stream(save.team, files, [](std::span<const std::byte> /*none*/) {});
    const PlannedFile& own = *std::ranges::find(files, save.team.own(), &PlannedFile::writer);
    std::vector<std::int64_t> ends;
    ends.reserve(own.entries.size());
    for (const Entry& entry : own.entries) ends.push_back(entry.end);
    write_sealed(save, files, own, *output, ends, 0, [&](const std::vector<Digest>& digests) {
      Checksum checksum;
      for (std::size_t i = 0; i < digests.size(); ++i) checksum.add(own.entries[i], digests[i]);
      Metadata metadata = save.metadata;
      metadata[version_key] = std::to_string(file_version);
      metadata[checksum_key] = checksum.text(metadata);
      return metadata;
    });
    output->publish_durably();
  });
}

void write_shard(const Save& save, const std::vector<PlannedFile>& files, const SaveSite& site, const File& output) {
  const PlannedFile& own = files[save.team.own()];
  const std::int64_t bytes = own.entries.empty() ? 0 : own.entries.back().end;
  std::vector<std::int64_t> ends;
  for (std::int64_t start = 0; start < bytes; start += block_bytes)
    ends.push_back(std::min(start + block_bytes, bytes));
  write_sealed(save, files, own, output, ends, site.save, [](const std::vector<Digest>& digests) {
    std::string blocks;
    for (const Digest digest : digests) blocks += block_text(digest);
    return Metadata{{version_key, std::to_string(folder_version)}, {blocks_key, blocks}};
  });
  output.sync();
}

safetensors::Index index_of(const Save& save, const std::vector<PlannedFile>& files, const SaveSite& site) {
  safetensors::Index index = {.shard_of = {}, .metadata = save.metadata};
  Checksum checksum;
  for (const PlannedFile& file : files) {
    const std::string shard = site.shard_name(file.writer);
    for (const Entry& entry : file.entries) checksum.add(entry, index.shard_of[entry.name] = shard);
  }
  index.metadata[version_key] = std::to_string(folder_version);
  index.metadata[save_key] = std::to_string(site.save);
  index.metadata[checksum_key] = checksum.text(index.metadata);
  return index;
}

bool names_folder(const fs::path& path) { return !path.has_filename() || is_directory(path); }

/// A path keeps the form that it has, as only then can the new checkpoint replace the old in one step.
bool suits_folder(const Save& save) {
  return names_folder(save.path) || (save.team.size() > 1 && save.contents.bytes() >= large_checkpoint_bytes &&
                                     save.path.extension() != ".safetensors" && !exists(symlink_status(save.path)));
}

/// Returns false if it is to be a single file.
bool write_folder(const Save& save) {
  const Team& team = save.team;
  const fs::path path = save.path.has_filename() ? save.path : save.path.parent_path();
  std::optional<PendingFolder> folder;
  std::string offer;
  team.together([&] {
    if (team.own() != 0 || !suits_folder(save)) return;
    const SaveSite& made = folder.emplace(path, team.size()).site();
    offer = fmt::format("{} {:d} {:d}", made.save, made.is_new, names_folder(save.path));
  });
  SaveSite site;
  bool is_asked_for = false;
  if (!(std::istringstream(team.first_text(offer)) >> site.save >> site.is_new >> is_asked_for)) return false;

  std::optional<File> shard;
  const std::string unreachable =
      team.failure_of([&] { shard.emplace(site.folder(path) / site.shard_name(team.own()), O_WRONLY); });
  if (!unreachable.empty() && !is_asked_for) return false;
  if (!unreachable.empty()) fail("all ranks must name one folder, on a file system that they share; {}", unreachable);

  std::vector<PlannedFile> files;
  team.together([&] { files = save.contents.shard_files(team.size()); });
  team.together([&] {
    write_shard(save, files, site, *shard);
    shard.reset();
  });
  team.together([&] {
    if (folder) folder->publish(index_of(save, files, site));
  });
  return true;
}

}  // namespace

void write_checkpoint(const Save& save) {
  if (!write_folder(save)) write_single_files(save);
}

}  // namespace warmfuse::checkpoints
