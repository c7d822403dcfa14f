#include "jit/cuda/matmul_ways.h"

#include <algorithm>
#include <iterator>
#include <memory>

#include "jit/cuda/gemm.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

constexpr std::int64_t most_batches = 65535;

/// As many of the batches from `first` on as one call takes.
GemmProblem batches_from(GemmProblem problem, std::int64_t first) {
  problem.batches = std::min(most_batches, problem.batches - first);
  for (Matrix* matrix : {&problem.a, &problem.b, &problem.d, problem.c ? &*problem.c : nullptr}) {
    if (matrix != nullptr) matrix->place.offset += first * matrix->batch_stride * size_of(matrix->dtype);
  }
  return problem;
}

bool lower_division(LaunchWriter& writer, const MatmulDivision& division, std::string_view algorithm) {
  Launches calls;
  for (std::int64_t first = 0; first < division.problem.batches; first += most_batches) {
    if (!calls.emplace_back(Gemm::plan(writer.gpu, batches_from(division.problem, first), algorithm))) return false;
  }
  writer.scratch(division.scratch_bytes);
  lower_loops(writer, division.before);
  std::ranges::move(calls, std::back_inserter(writer.launches));
  lower_loops(writer, division.after);
  return true;
}

/// The name of a way is this, and then the algorithm's.
std::string prefix_of(const MatmulDivision& division) {
  return fmt::format("epilogue {} and algorithm ", static_cast<int>(division.problem.epilogue));
}

cache::Key bucket_of(const std::vector<MatmulDivision>& divisions) {
  cache::Hasher hasher;
  hasher.add(blas().cublasLtGetVersion());  // An algorithm's name holds for one version.
  for (const MatmulDivision& division : divisions) {
    hasher.add(hash_kind(division.problem).finish());
    for (const PlacedLoop& placed : division.after) hash_into(hasher, placed.loop.kernel);
  }
  const GemmProblem& problem = divisions.front().problem;
  add_to_bucket(hasher, {problem.batches, problem.rows, problem.columns, problem.depth});
  return hasher.finish();
}

}  // namespace

Choice matmul_choice(Gpu& gpu, std::vector<MatmulDivision> divisions, std::vector<Written> results) {
  const auto shared = std::make_shared<const std::vector<MatmulDivision>>(std::move(divisions));
  const auto rivals = [&gpu, shared] {
    std::vector<std::string> ways;
    for (const MatmulDivision& division : *shared) {
      for (const std::string& algorithm : Gemm::algorithms(gpu, batches_from(division.problem, 0)))
        ways.push_back(prefix_of(division) + algorithm);
    }
    if (!ways.empty()) ways.erase(ways.begin());
    return ways;
  };
  const auto lower = [shared](LaunchWriter& writer, std::string_view way) {
    for (const MatmulDivision& division : *shared) {
      const std::string prefix = prefix_of(division);
      if (way.starts_with(prefix)) return lower_division(writer, division, way.substr(prefix.size()));
    }
    return way == usual_way && lower_division(writer, shared->front(), {});
  };
  const DType dtype = shared->front().problem.a.dtype;
  return {.name = describe(shared->front().problem),
          .bucket = bucket_of(*shared),
          .rivals = rivals,
          .lower = lower,
          .results = std::move(results),
          // TF32 keeps as many bits as float16.
          .precision = shared->front().problem.tf32 ? DType::Float16 : dtype};
}

}  // namespace warmfuse::exec::cuda
