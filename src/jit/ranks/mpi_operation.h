#pragma once

#include <array>
#include <atomic>
#include <span>
#include <vector>

#include "cache/key.h"
#include "jit/memory.h"
#include "jit/ranks/mpi_library.h"
#include "jit/ranks/network.h"
#include "jit/ranks/news.h"

namespace warmfuse::exec::ranks::network {

/// One exchange, as a series of MPI requests: the signatures, and then the elements a piece at a time. No call blocks,
/// so that a wait can be given up.
struct Operation {
 public:
  Operation(Message what, const std::byte* from, std::byte* to);

  /// Goes on as far as it can without waiting, and returns whether anything happened. Needs the lock on MPI.
  bool advance(MPI_Comm communicator);
  bool is_done() const { return done_.load(std::memory_order_acquire); }
  /// Whether the other ranks are known to have come.
  bool has_met() const { return met_; }

  const Message message;

 private:
  struct Signature {
    cache::Key key;
    News news;
    std::array<char, 176> text;
  };

  void post_signatures(MPI_Comm communicator);
  void compare_signatures() const;
  void take_news() const;
  void post_piece(MPI_Comm communicator);
  void post_ring_step(MPI_Comm communicator);
  void finish_ring_step();
  std::span<std::byte> ring_segment(int steps_back) const;
  void check(int result) const;

  /// What a Send sends, or what a step of the ring receives to add.
  Buffer copy_;
  const std::byte* from_;
  std::byte* to_;
  Signature own_{};
  std::vector<Signature> others_;
  MPI_Request request_ = MPI_REQUEST_NULL;
  MPI_Request ring_send_ = MPI_REQUEST_NULL;
  /// The piece that is going round the ring, and the steps that it has left.
  std::span<std::byte> ring_piece_;
  int ring_steps_ = 0;
  std::int64_t posted_ = 0;  ///< Elements.
  bool begun_ = false;
  std::atomic<bool> met_ = false;
  std::atomic<bool> done_ = false;
};

/// Ends the job, saying what was being done, unless `result` is success.
void check_mpi(int result, std::string_view doing);

}  // namespace warmfuse::exec::ranks::network
