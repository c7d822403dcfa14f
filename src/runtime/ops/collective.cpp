#include "warmfuse/ops/collective.h"

#include <numeric>

#include "jit/ranks/message.h"
#include "runtime/ops/common.h"
#include "runtime/ranks/ranks.h"
#include "runtime/record/recorder.h"

namespace warmfuse {

using namespace ops;

namespace {

/// Alone, a rank has nothing to exchange.
Value among(const ProcessGroup& group, Op op, Value x, int peer = 0) {
  return group.size() == 1 ? x : collective(op, x, runtime::ranks_of(group.id(), peer));
}

/// The exchanges join and cut along the first axis.
Value along_axis(const ProcessGroup& group, Op op, Value x, std::int64_t axis) {
  Shape order = x.shape();
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[0], order[axis]);
  return permute(among(group, op, permute(x, order)), order);
}

void check_peer(std::string_view op, int peer, const ProcessGroup& group, bool may_be_own) {
  if (peer < 0 || peer >= group.size()) fail("{}: there is no rank {} in a group of {}", op, peer, group.size());
  if (peer == group.rank() && !may_be_own) fail("{}: rank {} is this process itself", op, peer);
}

/// What is pending may hold collectives, which come first.
void run_pending(std::string_view call) { runtime::end_segment(fmt::format("it calls {}", call)); }

}  // namespace

ProcessGroup::ProcessGroup() : id_(exec::ranks::world().id) {}

int ProcessGroup::rank() const { return exec::ranks::group(id_).rank; }
int ProcessGroup::size() const { return exec::ranks::group(id_).size(); }

ProcessGroup ProcessGroup::split(int color, std::optional<int> key) const {
  if (color < 0) fail("split: the color {} is negative", color);
  run_pending("split");
  return ProcessGroup(exec::ranks::split(exec::ranks::group(id_), color, key.value_or(rank())).id);
}

void ProcessGroup::barrier() const {
  run_pending("barrier");
  exec::ranks::agree({.group = &exec::ranks::group(id_), .signature = "barrier"});
}

Tensor replicate(const Tensor& x, const ProcessGroup& group) {
  return compute([&] { return among(group, Op::Replicate, value_of("replicate", x)); });
}

Tensor all_reduce(const Tensor& x, const ProcessGroup& group) { return all_reduce(x, ReduceOp::Sum, group); }

Tensor all_reduce(const Tensor& x, ReduceOp op, const ProcessGroup& group) {
  constexpr std::string_view name = "all_reduce";
  return compute([&] {
    if (op == ReduceOp::Sum) return among(group, Op::AllReduce, number_value(name, x));
    if (op == ReduceOp::Avg) {
      const Value v = floating_value(name, x);
      return among(group, Op::AllReduce, v / scalar_like(v, group.size()));
    }
    // The libraries' own extremes say nothing of NaN, and have no derivative.
    const Value all = among(group, Op::AllGather, reshape(value_of(name, x), {1, x.numel()}));
    return reshape(reduce(op == ReduceOp::Max ? Op::Max : Op::Min, all, {0}), x.shape());
  });
}

Tensor all_gather(const Tensor& x, std::int64_t dim, const ProcessGroup& group) {
  return compute([&] {
    const Value v = at_least_1d(value_of("all_gather", x));
    return along_axis(group, Op::AllGather, v, axis_of("all_gather", v.shape(), dim));
  });
}

Tensor reduce_scatter(const Tensor& x, std::int64_t dim, const ProcessGroup& group) {
  constexpr std::string_view op = "reduce_scatter";
  return compute([&] {
    const Value v = at_least_1d(number_value(op, x));
    const std::int64_t axis = axis_of(op, v.shape(), dim);
    if (v.shape()[axis] % group.size() != 0)
      fail("{}: dimension {} of {} does not split among {} ranks", op, dim, x.shape(), group.size());
    return along_axis(group, Op::ReduceScatter, v, axis);
  });
}

Tensor broadcast(const Tensor& x, int src, const ProcessGroup& group) {
  check_peer("broadcast", src, group, true);
  return compute([&] { return among(group, Op::FromRoot, value_of("broadcast", x), src); });
}

Tensor send(const Tensor& x, int dst, const ProcessGroup& group) {
  check_peer("send", dst, group, false);
  return compute([&] { return among(group, Op::Send, value_of("send", x), dst); });
}

Tensor recv(const Tensor& like, int src, const ProcessGroup& group) {
  check_peer("recv", src, group, false);
  return compute([&] { return among(group, Op::Receive, value_of("recv", like), src); });
}

}  // namespace warmfuse
