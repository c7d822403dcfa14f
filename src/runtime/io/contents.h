#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/io/safetensors_header.h"
#include "runtime/io/team.h"
#include "runtime/io/whole.h"

namespace warmfuse::checkpoints {

/// A file that one member of the team writes.
struct PlannedFile {
  int writer = 0;
  std::vector<safetensors::Entry> entries = {};
  /// For each entry, the members that supply it, with what they hold.
  std::vector<std::vector<std::pair<int, Box>>> sources = {};
};

/// The tensors of a checkpoint as the team holds them: this rank's elements, and where all the others are. Once made,
/// it uses no tensor and no group, so any thread may go on with it.
class Contents {
 public:
  /// All ranks of the `groups` must call it. The `tensors` come first in a file, in their order.
  Contents(Parts parts, const NamedTensors& tensors, const Groups& groups, const Team& team);

  /// Takes a copy of the elements, which training may then overwrite in place.
  void detach();

  std::int64_t bytes() const;
  /// A file with all tensors.
  PlannedFile whole_file(int writer) const;
  /// One file for each member, of like sizes.
  std::vector<PlannedFile> shard_files(int members) const;

  /// Passes the data of this member's file, if it has one, to `write` in order, and supplies those of the others. No
  /// rank holds more than a slab for each writer. If `write` fails, the rest is dropped, and its error thrown at the
  /// end.
  void stream(const Team& team, const std::vector<PlannedFile>& files,
              FunctionRef<void(std::span<const std::byte>)> write) const;

 private:
  struct Holding {
    DType dtype = DType::Float32;
    Shape whole = {};
    Box box = {};
    std::size_t from_end = 0;
  };
  /// By member.
  using Holdings = std::map<int, Holding>;

  /// Of copies of the same elements, that of the member `preferred` is taken, or else the first.
  PlannedFile plan(int writer, std::vector<const std::string*> names, int preferred) const;

  std::map<std::string, runtime::Array> own_;
  std::map<std::string, Holdings> all_;
};

}  // namespace warmfuse::checkpoints
