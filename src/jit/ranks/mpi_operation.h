#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <vector>

#include "cache/key.h"
#include "jit/memory.h"
#include "jit/ranks/network.h"
#include "jit/ranks/news.h"
#include "jit/ranks/ring.h"
#include "support/trace.h"

namespace warmfuse::exec::ranks::network {

/// That of the ranks' last meeting.
inline constexpr const char* exit_signature = "exit";

/// One exchange, as a series of MPI requests: the signatures, and then the elements a piece at a time. No call blocks,
/// so that a wait can be given up.
struct Operation {
 public:
  Operation(Message what, const std::byte* from, std::byte* to);

  /// A collective's signature sets out at once, so that the links need not fall idle when its turn comes.
  void enter_lane(Communicator& communicator);
  /// Goes on as far as it can without waiting, and returns whether anything happened. Needs the lock on MPI.
  bool advance(const Communicator& communicator);
  bool is_done() const { return done_.load(std::memory_order_acquire); }
  /// Once it is in its lane. A transfer has none.
  const CollectiveId& id() const { return id_; }
  /// For the trace: a thread has nothing more to do until this is done.
  void note_waiter();

  const Message message;

 private:
  struct Signature {
    cache::Key key;
    News news;
    std::array<char, 176> text;
  };

  void begin(const Communicator& communicator);
  void compare_signatures() const;
  void take_news() const;
  void post_piece(Handle communicator);
  void add_to_trace(const Communicator& communicator) const;

  /// What a Send sends.
  Buffer copy_;
  const std::byte* from_;
  std::byte* to_;
  CollectiveId id_;
  Signature own_{};
  std::vector<Signature> others_;
  Request request_{message};
  std::optional<Ring> ring_;
  std::int64_t posted_ = 0;  ///< Bytes.
  bool begun_ = false;
  bool met_ = false;
  std::atomic<bool> done_ = false;

  // Each is 0 unless it has been traced.
  trace::Time asked_at_ = 0;
  trace::Time begun_at_ = 0;
  trace::Time met_at_ = 0;
  std::atomic<trace::Time> awaited_at_ = 0;
};

}  // namespace warmfuse::exec::ranks::network
