// Asks cuBLASLt what its documentation leaves open. A refusal is an answer; the exit status is 1 only if something
// that it accepted gave other values than the documented ones. Each such line ends in MISMATCH.
#include <fmt/core.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <string_view>

#include "gpu_probe/gpu.h"

namespace warmfuse::probe {
namespace {

struct Size {
  int64_t m, n, k;
};

struct Plan {
  std::array<Size, 2> checked;  ///< Odd, then aligned.
  std::array<Size, 2> timed;
  int repeats;
  size_t elements;
};

// The timed sizes are those of GPT-2's feed-forward layer.
constexpr Plan full_plan = {{{{41, 19, 27}, {128, 32, 48}}}, {{{3071, 2047, 767}, {3072, 2048, 768}}}, 5, 3072 * 2048};
constexpr Plan small_plan = {{{{11, 5, 7}, {16, 8, 8}}}, {{{3, 2, 5}, {8, 2, 8}}}, 1, 1024};

class Probe {
 public:
  explicit Probe(const Plan& plan) : plan_(plan), gpu_(plan.elements) {}

  int run() {
    fmt::print("{}\n", gpu_.description());
    transfers();
    special_values();
    sums();
    residuals();
    table();
    fmt::print("\n{} accepted, {} refused, {} mismatches\n", accepted_, refused_, mismatches_);
    return mismatches_ == 0 && accepted_ > 0 ? 0 : 1;
  }

 private:
  const char* verdict(bool holds) {
    mismatches_ += !holds;
    return holds ? "" : "  MISMATCH";
  }

  /// The outputs, or nothing after printing the refusal.
  std::optional<Outputs> attempt(const Problem& problem, const Inputs& inputs, std::string_view label) {
    Attempt result = gpu_.run(problem, inputs);
    ++(result.outputs ? accepted_ : refused_);
    if (!result.outputs) fmt::print("{}: refused, {}\n", label, result.refusal);
    return std::move(result.outputs);
  }

  /// A problem of the aligned size, with the transposes that the sums need.
  Problem ordinary(const Epilogue& own, const Precision& precision = precisions()[0]) const {
    const Size size = plan_.checked[1];
    return {precision, own, size.m, size.n, size.k, false, own.vector == Vector::SumOfB};
  }

  /// Inputs for which the activation sees C exactly, even where that is -0: the product is -0 too.
  static Inputs inputs_giving(Problem& problem, const Values& pattern) {
    problem.alpha = -1;
    problem.beta = 1;
    Inputs inputs = random_inputs(problem);
    inputs.a.assign(inputs.a.size(), 0);
    inputs.b.assign(inputs.b.size(), 0);
    for (size_t i = 0; i < inputs.c.size(); ++i) inputs.c[i] = pattern[i % pattern.size()];
    return inputs;
  }

  void transfers() {
    fmt::print("\nA copy reads and writes {:.0f} GB/s\n", gpu_.copy_gbps(64 * plan_.elements));
    const std::optional<bool> right = gpu_.all_reduce_is_right();
    if (!right) return fmt::print("NCCL's all-reduce was not tried, as NCCL is missing\n");
    fmt::print("NCCL's all-reduce ran on one rank, plainly and from a graph{}\n", verdict(*right));
  }

  void special_values() {
    fmt::print("\nReLU and GELU\n");
    for (const Precision& precision : precisions()) {
      if (!gpu_.supports(precision)) continue;
      Problem problem = ordinary(epilogue(CUBLASLT_EPILOGUE_RELU_AUX), precision);
      const Inputs inputs = inputs_giving(problem, {0.0, -0.0, NAN, 1, -1});
      if (const auto out = attempt(problem, inputs, precision.name)) {
        fmt::print("{}: ReLU's mask is {} at 0, {} at -0 and {} at NaN; ReLU of NaN is {}{}\n", precision.name,
                   out->saved[0], out->saved[1], out->saved[2], out->d[2],
                   verdict(out->saved[3] == 1 && out->saved[4] == 0));
      }
    }
    Problem problem = ordinary(epilogue(CUBLASLT_EPILOGUE_GELU));
    Values sweep(problem.m * problem.n);
    for (size_t i = 0; i < sweep.size(); ++i) sweep[i] = 16.0 * i / sweep.size() - 8;
    const Inputs inputs = inputs_giving(problem, sweep);
    if (const auto out = attempt(problem, inputs, "GELU")) {
      const Values expected = reference(problem, inputs).d;
      Values exact = sweep;
      for (double& x : exact) x *= std::erfc(-x / std::sqrt(2)) / 2;
      const double from_tanh = relative_error(out->d, expected) * expected.back(),
                   from_erf = relative_error(out->d, exact) * exact.back();
      fmt::print("f32: on [-8, 8] GELU is within {:.1e} of the tanh form and {:.1e} of the erf form{}\n", from_tanh,
                 from_erf, verdict(from_tanh < from_erf));
    }
  }

  void sums() {
    fmt::print("\nBias gradients, with alpha = 2, beta = 3 and an old value in the buffer\n");
    for (const Epilogue& own : epilogues()) {
      if (!own.sums()) continue;
      Problem problem = ordinary(own);
      const Inputs inputs = random_inputs(problem);
      problem.alpha = 2;
      problem.beta = 3;
      const auto out = attempt(problem, inputs, own.name);
      if (!out) continue;
      // The reference's sum is of D, which alpha and beta have entered, or else of the bare operand.
      const Values sum = reference(problem, inputs).vector;
      std::string formula = "none of the formulas tried";
      bool overwrites = false;
      for (const double scale : {1.0, 2.0}) {
        for (const double kept : {0.0, 1.0, 3.0}) {
          Values candidate = sum;
          for (size_t i = 0; i < sum.size(); ++i) candidate[i] = scale * sum[i] + kept * inputs.vector[i];
          if (relative_error(out->vector, candidate) > 1e-3) continue;
          formula = fmt::format("{} * sum of {} + {} * old", scale,
                                own.vector == Vector::SumOfResult ? "D" : "the operand", kept);
          overwrites = kept == 0;
        }
      }
      fmt::print("{}: {}{}\n", own.name, formula, verdict(overwrites));
    }
  }

  void residuals() {
    fmt::print("\nWith beta = 1: the error against adding C before the bias and the activation\n");
    for (const Epilogue& own : epilogues()) {
      for (const Precision& precision : {precisions()[0], precisions()[2]}) {
        for (const bool in_place : {true, false}) {
          if (!gpu_.supports(precision)) continue;
          Problem problem = ordinary(own, precision);
          problem.beta = 1;
          problem.in_place = in_place;
          const Inputs inputs = random_inputs(problem);
          const std::string label = fmt::format("{} {}, C {}", own.name, precision.name, in_place ? "is D" : "apart");
          if (const auto out = attempt(problem, inputs, label)) {
            const double error = relative_error(problem, *out, reference(problem, inputs));
            fmt::print("{}: {:.1e}{}\n", label, error, verdict(error <= precision.limit));
          }
        }
      }
    }
  }

  void table() {
    fmt::print("\nErrors are at {}x{}x{} (odd) and {}x{}x{}; times, in microseconds, at {}x{}x{} (odd) and {}x{}x{}\n",
               plan_.checked[0].m, plan_.checked[0].n, plan_.checked[0].k, plan_.checked[1].m, plan_.checked[1].n,
               plan_.checked[1].k, plan_.timed[0].m, plan_.timed[0].n, plan_.timed[0].k, plan_.timed[1].m,
               plan_.timed[1].n, plan_.timed[1].k);
    fmt::print("{:9}{:15}{:4}{:8}{:>6}{:>9}{:>11}{:>9}{:>9}{:>9}\n", "type", "epilogue", "ops", "shape", "algos",
               "error", "twin error", "fused", "twin", "plain");
    for (const Precision& precision : precisions()) {
      if (!gpu_.supports(precision)) continue;
      for (const Epilogue& own : epilogues()) {
        for (int variant = 0; variant < 8; ++variant) row(precision, own, variant & 4, variant & 2, variant & 1);
      }
    }
  }

  void row(const Precision& precision, const Epilogue& own, bool transpose_a, bool transpose_b, int shape) {
    const auto sized = [&](Size size) {
      return Problem{precision, own, size.m, size.n, size.k, transpose_a, transpose_b};
    };
    const Problem problem = sized(plan_.checked[shape]);
    const Inputs inputs = random_inputs(problem);
    fmt::print("{:9}{:15}{}{:3}{:8}", precision.name, own.name, "NT"[transpose_a], "NT"[transpose_b],
               shape == 0 ? "odd" : "aligned");
    const Attempt fused = gpu_.run(problem, inputs);
    ++(fused.outputs ? accepted_ : refused_);
    if (!fused.outputs) return fmt::print("{:6}  {}\n", fused.algorithms, fused.refusal);

    const Outputs expected = reference(problem, inputs);
    const double error = relative_error(problem, *fused.outputs, expected);
    // The twin sums an operand only as the library is known to want it laid out.
    const bool has_twin =
        !(own.vector == Vector::SumOfA && transpose_a) && !(own.vector == Vector::SumOfB && !transpose_b);
    const auto twin = has_twin ? gpu_.run(problem, inputs, Way::Twin).outputs : std::nullopt;
    const double twin_error = twin ? relative_error(problem, *twin, expected) : NAN;
    fmt::print("{:6}{:9.1e}{:11.1e}", fused.algorithms, error, twin_error);
    gpu_.fill(precision);
    for (const Way way : {Way::Fused, Way::Twin, Way::Plain}) {
      const auto time =
          way == Way::Twin && !twin ? std::nullopt : gpu_.time(sized(plan_.timed[shape]), way, plan_.repeats);
      fmt::print("{:>9}", time ? fmt::format("{:.1f}", *time) : "-");
    }
    fmt::print("{}\n", verdict(error <= precision.limit && !(twin_error > precision.limit)));
  }

  const Plan& plan_;
  Gpu gpu_;
  int accepted_ = 0, refused_ = 0, mismatches_ = 0;
};

}  // namespace
}  // namespace warmfuse::probe

int main(int argc, char** argv) {
  using namespace warmfuse::probe;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A run that is cut short keeps its lines.
  const std::string_view option = argc > 1 ? argv[1] : "";
  if (argc > 2 || (argc == 2 && option != "--small" && option != "--device")) {
    fmt::print(stderr,
               "usage: warmfuse-gpu-probe [--small | --device]\n"
               "  --small   Tiny sizes, as for the simulator; the times then mean nothing\n"
               "  --device  Only check that there is a device, and name it\n");
    return 2;
  }
  try {
    if (option != "--device") return Probe(option == "--small" ? small_plan : full_plan).run();
    fmt::print("{}\n", Gpu(1).description());
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "warmfuse-gpu-probe: {}\n", error.what());
    return 1;
  }
}
