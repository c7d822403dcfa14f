#include "jit/cuda/lowering.h"
#include "jit/scan_plan.h"

namespace warmfuse::exec::cuda {
namespace {

class ScanLaunch final : public Launch {
 public:
  ScanLaunch(ScanPlan plan, Device device) : plan_(std::move(plan)), no_error_(sizeof(Bits), device) {
    no_error_.zero();
  }

  void enqueue(Frame frame, const RunContext& context) const override {
    // A turn's updates are its results. After a failure they must still be stored, as later kernels trust indices.
    RunContext ungated = context;
    ungated.error_word = address_of(no_error_.data());
    plan_.run(frame, ungated,
              [&](Address to, Address from, std::int64_t bytes) { copy_on(stream_of(context), to, from, bytes); });
  }
  std::string name() const override { return "scan"; }

 private:
  ScanPlan plan_;
  Buffer no_error_;
};

}  // namespace

void lower_scan(Lowering& lowering, ir::Id scan) {
  ScanPlan plan(lowering.planned, scan, lowering.scratch(0));
  lowering.scratch(plan.scratch_bytes());
  plan.add_to(lowering.report);
  lowering.launches.push_back(std::make_unique<ScanLaunch>(std::move(plan), lowering.gpu.device));
}

}  // namespace warmfuse::exec::cuda
