#include "jit/ranks/ring.h"

#include <algorithm>
#include <cstring>

namespace warmfuse::exec::ranks::network {
namespace {

constexpr std::int64_t least_part_bytes = std::int64_t{1} << 15;

struct RingPace {
  std::int64_t segment_bytes;
  std::int64_t runners;
};
// A segment should stay in cache while it is added.
constexpr RingPace on_one_host = {.segment_bytes = 512 << 10, .runners = 2};
// Up to 64 KiB, Open MPI writes a message straight to its socket, and the kernel moves it while the rank computes. A
// larger one waits for the receiver's consent, which queues behind whatever that is sending.
constexpr RingPace across_hosts = {.segment_bytes = 60 << 10, .runners = 64};

std::int64_t whole_elements(const Message& message) {
  return message.op == ir::Op::AllGather ? message.count * message.group->size() : message.count;
}

}  // namespace

bool Ring::suits(const Message& message) {
  return (message.op == ir::Op::AllReduce || message.op == ir::Op::ReduceScatter || message.op == ir::Op::AllGather) &&
         whole_elements(message) * size_of(message.dtype) >= least_part_bytes * message.group->size();
}

Ring::Ring(const Message& message, const Communicator& communicator, const std::byte* from, std::byte* to)
    : message_(message),
      communicator_(communicator.handle),
      from_(from),
      to_(to),
      ranks_(message.group->size()),
      first_step_(message.op == ir::Op::AllGather ? ranks_ - 1 : 0),
      end_step_((message.op == ir::Op::ReduceScatter ? 1 : 2) * (ranks_ - 1)),
      elements_(whole_elements(message)) {
  const RingPace pace = communicator.spans_hosts ? across_hosts : on_one_host;
  segment_bytes_ = pace.segment_bytes;
  const std::int64_t largest_part = (elements_ + ranks_ - 1) / ranks_ * size_of(message.dtype);
  laps_ = (largest_part + segment_bytes_ - 1) / segment_bytes_;
  for (int i = 0; i < std::min(laps_, pace.runners); ++i) {
    runners_.push_back({.lap = i, .sending = Request(message), .receiving = Request(message), .step = first_step_});
  }
}

bool Ring::advance() {
  bool moved = false;
  for (; !is_done(); turn_ = (turn_ + 1) % runners_.size()) {
    Runner& runner = runners_[turn_];
    if (!runner.receiving.is_finished() || !runner.sending.is_finished()) break;
    if (runner.is_posted) finish(runner);
    if (runner.lap < laps_) post(runner);
    moved = true;
  }
  return moved;
}

/// At each step a rank passes on what it received at the one before. The last sum that it receives is of its own part.
Ring::Segment Ring::received_at(std::int64_t lap, int step) const {
  const int part = (message_.group->rank + 2 * ranks_ - step - 2) % ranks_;
  const auto start_of = [&](int index) { return elements_ * index / ranks_ * size_of(message_.dtype); };
  const std::int64_t end = start_of(part + 1);
  const std::int64_t offset = std::min(start_of(part) + lap * segment_bytes_, end);
  return {.offset = offset, .size = static_cast<std::size_t>(std::min(end - offset, segment_bytes_))};
}

/// Where a step's segment lies once the step is over. A reduce-scatter has no room for the parts of others.
std::span<std::byte> Ring::result_of(const Runner& runner, int step) const {
  const Segment segment = received_at(runner.lap, step);
  if (message_.op != ir::Op::ReduceScatter) return {to_ + segment.offset, segment.size};
  if (step == end_step_ - 1) return {to_ + runner.lap * segment_bytes_, segment.size};
  return {runner.scratch.data() + step % 2 * segment_bytes_, segment.size};
}

void Ring::post(Runner& runner) {
  const int step = runner.step;
  const bool adds_in_place = step < ranks_ - 1 && from_ == to_;
  const bool holds_others = message_.op == ir::Op::ReduceScatter && ranks_ > 2;
  if (runner.scratch.size() == 0 && (adds_in_place || holds_others))
    runner.scratch = Buffer((holds_others ? 2 : 1) * segment_bytes_);

  std::span<const std::byte> out;
  if (step > first_step_) {
    out = result_of(runner, step - 1);
  } else if (const Segment own = received_at(runner.lap, step - 1); message_.op == ir::Op::AllGather) {
    out = {from_ + runner.lap * segment_bytes_, own.size};
    if (out.data() != to_ + own.offset) std::memcpy(to_ + own.offset, out.data(), own.size);
  } else {
    out = {from_ + own.offset, own.size};
  }
  std::span<std::byte> in = result_of(runner, step);
  if (adds_in_place) in = {runner.scratch.data(), in.size()};
  const int rank = message_.group->rank;
  runner.receiving.receive(in, (rank + ranks_ - 1) % ranks_, ring_tag, communicator_);
  runner.sending.send(out, (rank + 1) % ranks_, ring_tag, communicator_);
  runner.is_posted = true;
}

void Ring::finish(Runner& runner) {
  runner.is_posted = false;
  if (runner.step < ranks_ - 1) {
    const std::span<std::byte> result = result_of(runner, runner.step);
    const std::byte* const addend =
        from_ == to_ ? runner.scratch.data() : from_ + received_at(runner.lap, runner.step).offset;
    const MpiSum sum = mpi_sum(message_.dtype);
    const auto count = static_cast<int>(std::ssize(result) / size_of(message_.dtype));
    check_mpi(mpi().MPI_Reduce_local(addend, result.data(), count, sum.type, sum.op), message_.signature);
  }
  if (++runner.step < end_step_) return;
  runner.step = first_step_;
  runner.lap += std::ssize(runners_);
  ++laps_done_;
}

}  // namespace warmfuse::exec::ranks::network
