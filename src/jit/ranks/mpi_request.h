#pragma once

#include <array>
#include <span>

#include "jit/ranks/message.h"
#include "jit/ranks/mpi_library.h"

namespace warmfuse::exec::ranks::network {

/// The same on all ranks of a group, and no other group's: its first rank, and its id there.
using GroupName = std::array<int, 2>;

struct CollectiveId {
  GroupName group = {};
  /// From 1. With 0, this names none.
  std::int64_t number = 0;

  bool operator==(const CollectiveId&) const = default;
};

/// MPI's side of a group.
struct Communicator {
  Handle handle = 0;
  /// Of the same ranks, for the signatures of collectives, which go ahead of earlier collectives' elements.
  Handle for_signatures = 0;
  GroupName name = {};
  bool spans_hosts = false;
  /// Those that this rank has entered so far.
  std::int64_t collectives = 0;
};

// The tags below these are the channels.
inline constexpr int roll_call_tag = channels;
inline constexpr int ring_tag = channels + 1;

/// Ends the job, saying what was being done, unless `result` is success.
void check_mpi(int result, std::string_view doing);

/// One call of MPI that goes on in the background, on behalf of a message. If it fails, the job ends.
class Request {
 public:
  explicit Request(const Message& message) : message_(&message) {}

  /// `peer` is in the message's group.
  void send(std::span<const std::byte> bytes, int peer, int tag, Handle communicator);
  void receive(std::span<std::byte> bytes, int peer, int tag, Handle communicator);
  /// Calls one of MPI's collectives, with the request as its last argument.
  template <class Function, class... Arguments>
  void post(Function function, Arguments... arguments) {
    handle_ = 0;
    is_active_ = true;
    check(function(arguments..., &handle_));
  }

  /// True before the first call, too.
  bool is_finished();

 private:
  void check(int result) const;

  const Message* message_;
  Handle handle_ = 0;
  int peer_ = -1;
  bool is_active_ = false;
};

}  // namespace warmfuse::exec::ranks::network
