#pragma once

#include <vector>

#include "jit/memory.h"
#include "jit/ranks/mpi_request.h"

namespace warmfuse::exec::ranks::network {

/// A large all-reduce, reduce-scatter or all-gather. MPI's own non-blocking sums are trees, in which ranks send and
/// hold whole copies. In a ring each sends its share, once for a sum and once for a gather.
///
/// The whole tensor has a part for each rank, and each part is cut into segments. A lap takes one segment of every part
/// round the ring. Several laps are under way at once, so that a link stays busy whatever its delay.
class Ring {
 public:
  /// A ring takes more steps than a tree, so it is for large parts.
  static bool suits(const Message& message);

  Ring(const Message& message, const Communicator& communicator, const std::byte* from, std::byte* to);

  /// Goes on as far as it can without waiting, and returns whether anything happened.
  bool advance();
  bool is_done() const { return laps_done_ == laps_; }

 private:
  /// Runs every so many laps, one after another. The runners take a step each in turn, so all ranks post their
  /// messages in one order.
  struct Runner {
    std::int64_t lap;
    Request sending;
    Request receiving;
    /// Of the lap. In the first ranks - 1 steps the segments are summed, and in as many more the sums are passed on.
    int step = 0;
    bool is_posted = false;
    Buffer scratch = {};
  };
  struct Segment {
    std::int64_t offset;
    std::size_t size;
  };

  Segment received_at(std::int64_t lap, int step) const;
  std::span<std::byte> result_of(const Runner& runner, int step) const;
  void post(Runner& runner);
  void finish(Runner& runner);

  const Message& message_;
  Handle communicator_;
  const std::byte* from_;
  std::byte* to_;
  int ranks_;
  int first_step_;
  int end_step_;
  /// Of the whole tensor.
  std::int64_t elements_;
  std::int64_t segment_bytes_;
  std::int64_t laps_;
  std::int64_t laps_done_ = 0;
  std::vector<Runner> runners_;
  std::size_t turn_ = 0;
};

}  // namespace warmfuse::exec::ranks::network
