// `warmfuse selftest`: runs each check, and reports on it.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>

#include "support/error.h"
#include "support/settings.h"
#include "support/text.h"
#include "tools/commands.h"
#include "tools/selftest/checks.h"
#include "tools/selftest/oracle_scope.h"
#include "warmfuse/placement.h"
#include "warmfuse/random.h"
#include "warmfuse/stats.h"

namespace warmfuse::tools {
namespace {

/// The largest error, as a share of the largest finite magnitude in `expected`. Throws if that is over `tolerance`.
double checked_error(std::string_view name, const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape())
    fail("{} is {}{}, and the oracle gives {}{}", name, actual.dtype(), actual.shape(), expected.dtype(),
         expected.shape());
  const std::vector<double> got = actual.to_vector<double>();
  const std::vector<double> wanted = expected.to_vector<double>();
  double scale = 0;
  for (const double value : wanted) scale = std::isfinite(value) ? std::max(scale, std::abs(value)) : scale;
  const double allowed = is_floating(actual.dtype()) ? tolerance * scale : 0;
  double largest = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    const double error = std::abs(got[i] - wanted[i]);
    if (!(error <= allowed)) {
      fail("{}, {}{}: element {} is {:.9g}, and the oracle gives {:.9g}", name, actual.dtype(), actual.shape(), i,
           got[i], wanted[i]);
    }
    largest = std::max(largest, error / scale);
  }
  return largest;
}

Results results_on(Device device, const Check& check) {
  const DeviceScope scope(device);
  manual_seed(0);
  return check.run();
}

double run_check(const Check& check, Device device, double tolerance) {
  const Results expected = [&] {
    const OracleScope oracle;
    return results_on(Device::cpu(), check);
  }();
  const Results actual = results_on(device, check);
  double largest = 0;
  for (std::size_t i = 0; i < expected.size(); ++i)
    largest = std::max(largest, checked_error(expected[i].first, actual[i].second, expected[i].second, tolerance));
  return largest;
}

}  // namespace

bool selftest(Device device) {
  const auto start = std::chrono::steady_clock::now();
  info();
  std::fflush(stdout);
  const DeviceScope usable(device);
  // TF32 keeps 10 bits of a matmul's operands.
  const double least_tolerance = device.is_cuda() && settings().cuda_tf32 ? 1e-2 : 0;

  fmt::print("\nResults on {} against the oracle, with the largest error as a share of the largest value:\n", device);
  const std::vector<Check> checks = all_checks();
  int failures = 0;
  for (const Check& check : checks) {
    fmt::print("{:<11}{:<31}", check.group, check.name);
    std::fflush(stdout);  // So that a crash or a hang leaves the check's name.
    const double tolerance = std::max(check.tolerance, least_tolerance);
    try {
      fmt::print("ok      {:.0e}, of {:.0e} allowed\n", run_check(check, device, tolerance), tolerance);
    } catch (const std::exception& error) {
      fmt::print("FAILED  {}\n", printable(error.what()));
      ++failures;
    }
  }

  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  fmt::print("\n{} of {} checks failed, in {:.1f} s; {} kernels compiled, {} loaded.\n", failures, checks.size(),
             time.count(), stats().kernels_compiled, stats().kernels_loaded);
  if (failures > 0) fmt::print("Please put all of this output into a bug report.\n");
  return failures == 0;
}

}  // namespace warmfuse::tools
