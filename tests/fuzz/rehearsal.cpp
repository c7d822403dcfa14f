#include "fuzz/rehearsal.h"

#include <algorithm>
#include <exception>

#include "fuzz/checks.h"
#include "ir/scan.h"
#include "runtime/record/recorder.h"
#include "warmfuse/ops.h"

namespace warmfuse::fuzz {
namespace {

struct TooLarge : std::exception {};

bool is_small(const ir::Program& program, std::int64_t most_elements) {
  constexpr int most_nodes = 500;
  return most_elements >= 0 && program.size() <= most_nodes &&
         std::ranges::all_of(program.nodes, [&](const ir::Node& node) {
           return node.shape.numel() <= most_elements && (!node.body || is_small(node.body->program, most_elements));
         });
}

/// While it lives, it is asked before a value is read.
class ReadGuard final : public runtime::TransformListener {
 public:
  explicit ReadGuard(std::int64_t most_elements) : most_elements_(most_elements) {
    runtime::recording().transform = this;
  }
  ReadGuard(const ReadGuard&) = delete;
  ReadGuard& operator=(const ReadGuard&) = delete;
  ~ReadGuard() override { runtime::recording().transform = nullptr; }

  runtime::Array peek(std::string_view op, const Tensor& tensor) override {
    runtime::Recording& r = runtime::recording();
    if (!is_small(r.builder.program, most_elements_)) throw TooLarge();
    r.transform = nullptr;
    runtime::Array array = runtime::array_of(op, tensor);
    r.transform = this;
    return array;
  }
  void check_write(std::string_view /*op*/, const runtime::TensorImpl& /*target*/, ir::Value /*value*/) override {}
  void check_untracked_use(std::string_view /*op*/, ir::Value /*value*/) override {}
  std::string_view name() const override { return "rehearse"; }
  std::uint64_t number() const override { return 0; }

 private:
  std::int64_t most_elements_;
};

}  // namespace

void rehearse(const std::function<Tensors()>& call, std::int64_t most_elements) {
  runtime::Recording& r = runtime::recording();
  Tensors results;
  const auto record_both_passes = [&] {
    {
      const ReadGuard guard(most_elements);
      results = call();
    }
    // The pass back through a part that has run would run this part too.
    if (most_elements >= 0 && !is_small(r.builder.program, most_elements)) throw TooLarge();
    Tensors sums;
    for (const Tensor& result : results) {
      if (result.requires_grad()) sums.push_back(result.sum().to(DType::Float32));
    }
    if (!sums.empty()) stack(sums).sum().backward();
    ir::verify(r.builder.program);
    if (most_elements < 0) throw TooLarge();
  };
  try {
    runtime::with_recording([&] {
      try {
        record_both_passes();
      } catch (...) {
        runtime::reset(r, false);  // Or it would run.
        throw;
      }
    });
    for (const Tensor& result : results) elements_of(result);
  } catch (const TooLarge&) {
    return;
  }
}

}  // namespace warmfuse::fuzz
