#include "jit/cuda/lowering.h"
#include "jit/cuda/nccl.h"

namespace warmfuse::exec::cuda {
namespace {

class ExchangeLaunch final : public Launch {
 public:
  ExchangeLaunch(Lowering& lowering, ir::Id id)
      : gpu_(lowering.gpu),
        message_(ranks::message_of(lowering.program, id)),
        from_(lowering.place_of(lowering.schedule.placement.layout(lowering.program[id].inputs[0]))),
        to_(lowering.place_of({.base = id})) {
    message_.signature += " on a GPU";
  }

  void enqueue(Frame frame, const RunContext& context) const override {
    end = queue_exchange(gpu_, stream_of(context), message_, from_.in(frame), to_.in(frame));
  }
  bool can_be_captured() const override { return false; }
  std::string name() const override { return message_.signature; }

  /// Of the run that is being queued. The GPU's lock guards it.
  mutable ExchangeEvent end;

 private:
  Gpu& gpu_;
  ranks::Message message_;
  Place from_;
  Place to_;
};

class AwaitLaunch final : public Launch {
 public:
  explicit AwaitLaunch(const ExchangeLaunch& exchange) : exchange_(exchange) {}

  void enqueue(Frame /*frame*/, const RunContext& context) const override {
    if (const ExchangeEvent end = std::move(exchange_.end))
      check(driver().cuStreamWaitEvent(stream_of(context), end.get(), 0), "ordering streams");
  }
  bool can_be_captured() const override { return false; }
  std::string name() const override { return exchange_.name(); }

 private:
  const ExchangeLaunch& exchange_;
};

}  // namespace

void lower_collective(Lowering& lowering, ir::Id id) {
  const ir::Node& node = lowering.program[id];
  if (node.op == ir::Op::Await) {
    const auto& exchange = static_cast<const ExchangeLaunch&>(*lowering.exchanges.at(node.inputs[0]));
    lowering.launches.push_back(std::make_unique<AwaitLaunch>(exchange));
  } else {
    lowering.exchanges[id] = lowering.launches.emplace_back(std::make_unique<ExchangeLaunch>(lowering, id)).get();
  }
}

}  // namespace warmfuse::exec::cuda
