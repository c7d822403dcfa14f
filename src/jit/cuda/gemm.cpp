#include "jit/cuda/gemm.h"

#include <algorithm>
#include <array>
#include <limits>
#include <unordered_map>

#include "jit/cuda/gemm_trial.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

constexpr std::size_t most_known_launches = 1 << 16;

std::string_view bytes_of(const Algorithm& algorithm) {
  return {reinterpret_cast<const char*>(&algorithm), sizeof algorithm};
}

std::string name_of(const Algorithm& algorithm) {
  return to_string(cache::hash_bytes(bytes_of(algorithm))).substr(0, 12);
}

/// What trials have found on one GPU. Its lock guards it.
struct Findings {
  template <class T>
  using Table = std::unordered_map<cache::Key, T, cache::KeyHash>;
  /// By algorithm and kind of problem.
  Table<bool> is_right;
  /// By algorithm and whole problem.
  Table<bool> launches;

  static Findings& of(const Gpu& gpu) {
    static auto* const all = new std::array<Findings, std::numeric_limits<std::int8_t>::max() + 1>;
    return (*all)[gpu.device.index()];
  }
};

cache::Key values_key(const GemmProblem& problem, const Algorithm& algorithm) {
  return hash_kind(problem).add(bytes_of(algorithm)).finish();
}

cache::Key launch_key(const GemmProblem& problem, const Algorithm& algorithm) {
  cache::Hasher hasher = hash_kind(problem);
  hasher.add(bytes_of(algorithm)).add(problem.batches).add(problem.rows).add(problem.columns).add(problem.depth);
  for (const Matrix& matrix :
       {problem.a, problem.b, problem.c.value_or(Matrix()), problem.d, problem.aux.value_or(Matrix())}) {
    hasher.add(matrix.stride).add(matrix.batch_stride);
  }
  return hasher.finish();
}

bool is_within_limits(const GemmProblem& problem) {
  return std::max({problem.rows, problem.columns, problem.depth}) <= std::numeric_limits<std::int32_t>::max() &&
         std::ranges::all_of(std::array{problem.a, problem.b, problem.c.value_or(problem.d), problem.d},
                             library_can_step_over);
}

/// The library may offer an epilogue and then refuse to run it, which must not happen halfway through a step. It does
/// not say how exact its epilogues are. So an algorithm that has one is launched once for each problem, and its values
/// are checked the first time that it is met.
bool passes_trial(Gpu& gpu, const GemmCall& call, const GemmProblem& problem, const Algorithm& algorithm) {
  if (problem.epilogue == CUBLASLT_EPILOGUE_DEFAULT) return true;
  Findings& findings = Findings::of(gpu);
  if (findings.launches.size() >= most_known_launches) findings.launches.clear();
  const cache::Key values = values_key(problem, algorithm);
  const cache::Key launch = launch_key(problem, algorithm);
  if (!findings.is_right.contains(values)) {
    findings.launches[launch] = findings.is_right[values] = GemmTrial(gpu, call, problem).is_right(algorithm);
  } else if (findings.is_right.at(values) && !findings.launches.contains(launch)) {
    findings.launches[launch] = GemmTrial(gpu, call, problem).launches(algorithm);
  }
  return findings.is_right.at(values) && findings.launches.at(launch);
}

}  // namespace

std::vector<std::string> Gemm::algorithms(Gpu& gpu, const GemmProblem& problem) {
  if (!is_within_limits(problem)) return {};
  const Gpu::Use use(gpu);
  std::vector<std::string> names;
  for (const Algorithm& algorithm : GemmCall(gpu, problem).algorithms(problem)) names.push_back(name_of(algorithm));
  return names;
}

std::unique_ptr<Gemm> Gemm::plan(Gpu& gpu, const GemmProblem& problem, std::string_view preferred) {
  if (!is_within_limits(problem)) return nullptr;
  const Gpu::Use use(gpu);
  auto gemm = std::make_unique<Gemm>(gpu, problem);
  std::vector<Algorithm> offered = gemm->call_.algorithms(problem);
  std::ranges::stable_partition(offered, [&](const Algorithm& each) { return name_of(each) == preferred; });
  const auto found = std::ranges::find_if(
      offered, [&](const Algorithm& each) { return passes_trial(gpu, gemm->call_, problem, each); });
  if (found == offered.end()) return nullptr;
  gemm->algorithm_ = *found;
  return gemm;
}

void Gemm::enqueue(Frame frame, const RunContext& context) const {
  const cublasStatus_t status = call_.enqueue(algorithm_, problem_, frame, stream_of(context));
  if (status != CUBLAS_STATUS_SUCCESS) check(status, "running " + name());
}

}  // namespace warmfuse::exec::cuda
