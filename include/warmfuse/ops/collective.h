#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Ops between the processes of a job. They are recorded and differentiated like any other. All ranks of a group must
// call the same ones in the same order, on tensors of one dtype and shape; otherwise the job ends, and says why.
//
// A result that is equal on all ranks counts once: each rank goes on to compute the same loss from it. Where the ranks
// go on differently, pass it through `replicate`.
namespace warmfuse {

/// Some of a job's processes, numbered from 0. A value that is cheap to copy.
class ProcessGroup {
 public:
  /// All processes that mpirun started; without it, this one alone. The first one made waits for every rank.
  ProcessGroup();
  /// This process alone.
  static ProcessGroup self() { return ProcessGroup(0); }

  /// This process's number in the group.
  int rank() const;
  /// The number of processes in it.
  int size() const;
  /// The group of those that give the same `color`, ordered by `key`, or else as here. Every rank must call it.
  ProcessGroup split(int color, std::optional<int> key = {}) const;
  /// Returns once every rank has called it.
  void barrier() const;

  /// For warmfuse's own use.
  int id() const { return id_; }

 private:
  explicit ProcessGroup(int id) : id_(id) {}

  int id_;
};

/// How `all_reduce` combines the ranks' values.
enum class ReduceOp : std::uint8_t { Sum, Avg, Max, Min };

/// `x`, which is equal on all ranks. Its gradient is summed over them.
Tensor replicate(const Tensor& x, const ProcessGroup& group = {});
/// The sum of `x` over the ranks. Its gradient passes back as it is.
Tensor all_reduce(const Tensor& x, const ProcessGroup& group = {});
/// The sum, mean, greatest or least of `x` over the ranks.
Tensor all_reduce(const Tensor& x, ReduceOp op, const ProcessGroup& group = {});
/// The ranks' tensors in order, joined along `dim`. A 0-d tensor counts as one element.
Tensor all_gather(const Tensor& x, std::int64_t dim = 0, const ProcessGroup& group = {});
/// This rank's share of the sum, which is cut evenly along `dim`.
Tensor reduce_scatter(const Tensor& x, std::int64_t dim = 0, const ProcessGroup& group = {});
/// The `x` of rank `src`. On the others, `x` gives the dtype and shape, and its gradient is zero.
Tensor broadcast(const Tensor& x, int src, const ProcessGroup& group = {});

/// Sends `x` to rank `dst`, without waiting for it. Returns a 0-d zero: add it to the loss, and `backward()` receives
/// the gradient of `x`.
Tensor send(const Tensor& x, int dst, const ProcessGroup& group = {});
/// The next tensor from rank `src`, which must have the dtype and shape of `like`. If `like` requires a gradient, so
/// does the result, and `backward()` sends that gradient back.
Tensor recv(const Tensor& like, int src, const ProcessGroup& group = {});

}  // namespace warmfuse

#pragma GCC visibility pop
