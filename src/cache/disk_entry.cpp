#include "cache/disk_entry.h"

#include <unistd.h>

#include <array>
#include <span>
#include <utility>

namespace warmfuse::cache {
namespace {

constexpr std::array<char, 8> file_magic = {'w', 'a', 'r', 'm', 'f', 'u', 's', 'e'};
constexpr std::uint64_t format_version = 2;
// Far beyond any kernel. A file that claims more is not read into memory to find out.
constexpr std::uint64_t largest_body = std::uint64_t{1} << 28;

/// The start of an entry's file. The body follows: the name, a zero byte and the payload.
struct Header {
  std::array<char, 8> magic = file_magic;
  std::uint64_t version = format_version;
  Key key;
  std::uint64_t size = 0;
  Key checksum;
};
static_assert(std::has_unique_object_representations_v<Header>);

}  // namespace

bool only_we_can_write(const struct stat& status) {
  return (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

Entry read_entry(const File& file, const Key& key) {
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode)) return {.fault = "it is not a file"};
  if (!only_we_can_write(status)) return {.fault = "another user owns it or can write it"};

  Header header;
  if (std::cmp_less(status.st_size, sizeof header)) return {.fault = "it is cut short"};
  file.read(0, std::as_writable_bytes(std::span(&header, 1)));
  if (header.magic != file_magic) return {.fault = "its format is unknown"};
  if (header.version != format_version) return {.fault = "another version of warmfuse wrote it"};
  if (header.key != key) return {.fault = "it holds another key"};
  if (header.size != status.st_size - sizeof header || header.size > largest_body)
    return {.fault = "its size is wrong"};

  std::string body(header.size, '\0');
  file.read(sizeof header, std::as_writable_bytes(std::span(body)));
  const std::size_t name_size = body.find('\0');
  if (hash_bytes(body) != header.checksum || name_size == std::string::npos) return {.fault = "its checksum is wrong"};
  return {.name = body.substr(0, name_size), .payload = body.substr(name_size + 1)};
}

// There is no fsync: the checksum catches what a power cut leaves.
void write_entry(const std::filesystem::path& path, const Key& key, std::string_view name, std::string_view payload) {
  const std::string body = (std::string(name.substr(0, name.find('\0'))) + '\0').append(payload);
  const Header header = {.key = key, .size = body.size(), .checksum = hash_bytes(body)};
  PendingFile file(path, S_IRUSR | S_IWUSR);
  file.write(std::as_bytes(std::span(&header, 1)));
  file.write(std::as_bytes(std::span(body)));
  file.publish();
}

}  // namespace warmfuse::cache
