#include "jit/cuda/result_sample.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "ir/layout.h"
#include "support/arithmetic.h"
#include "support/element.h"

namespace warmfuse::exec::cuda {
namespace {

constexpr std::int64_t most_sampled_runs = 16;
constexpr std::int64_t longest_sampled_run = 4096;

/// Of the difference's norm, over that of the values. Sums in another order stay well below it.
double tolerance_for(DType dtype) {
  if (is_half(dtype)) return dtype == DType::BFloat16 ? 1e-2 : 2e-3;
  return dtype == DType::Float64 ? 1e-10 : 1e-4;
}

bool are_close(std::span<const std::byte> found, std::span<const std::byte> expected, DType dtype, double tolerance) {
  if (!is_floating(dtype)) return std::ranges::equal(found, expected);
  double error = 0;
  double norm = 0;
  for (std::size_t at = 0; at < found.size(); at += static_cast<std::size_t>(size_of(dtype))) {
    const double x = load_element(&found[at], dtype).real();
    const double y = load_element(&expected[at], dtype).real();
    if (std::isfinite(y)) {
      error = std::hypot(error, x - y);
      norm = std::hypot(norm, y);
    } else if (std::isnan(y) ? !std::isnan(x) : x != y) {
      return false;
    }
  }
  return error <= tolerance * norm;
}

}  // namespace

ResultSample::ResultSample(Gpu& gpu, const Choice& choice, Frame frame) : gpu_(gpu) {
  for (const auto& [place, dtype, shape, strides] : choice.results) {
    const ir::Runs rows = ir::collapse(shape, strides);
    const std::int64_t count = shape.numel();
    const std::int64_t row = !rows.sizes.empty() && rows.strides.back() == 1 ? rows.sizes.back() : 1;
    const std::int64_t length = std::min(row, longest_sampled_run);
    const std::int64_t runs = std::min(divide_up(count, length), most_sampled_runs);
    Part part{.dtype = dtype,
              .tolerance = std::max(tolerance_for(dtype), tolerance_for(choice.precision)),
              .run_bytes = length * size_of(dtype)};
    for (std::int64_t i = 0; i < runs; ++i) {
      std::int64_t element = i == runs - 1 ? count - 1 : count / runs * i;
      element -= std::max<std::int64_t>(element % row + length - row, 0);
      std::int64_t offset = 0;
      for (int axis = rows.sizes.size() - 1; axis >= 0; element /= rows.sizes[axis--])
        offset += element % rows.sizes[axis] * rows.strides[axis];
      part.runs.push_back(place.in(frame) + offset * size_of(dtype));
    }
    part.expected = read(part);
    parts_.push_back(std::move(part));
  }
}

std::vector<std::byte> ResultSample::read(const Part& part) const {
  std::vector<std::byte> bytes(part.runs.size() * static_cast<std::size_t>(part.run_bytes));
  for (std::int64_t i = 0; i < std::ssize(part.runs); ++i)
    gpu_.peek(bytes.data() + i * part.run_bytes, part.runs[i], part.run_bytes);
  return bytes;
}

void ResultSample::spoil() const {
  constexpr unsigned char not_a_number = 0xff;  // In every floating dtype.
  for (const Part& part : parts_) {
    for (const Address run : part.runs) {
      check(driver().cuMemsetD8Async(static_cast<CUdeviceptr>(run), not_a_number,
                                     static_cast<std::size_t>(part.run_bytes), gpu_.stream()),
            "filling memory");
    }
  }
}

bool ResultSample::is_restored() const {
  return std::ranges::all_of(
      parts_, [&](const Part& part) { return are_close(read(part), part.expected, part.dtype, part.tolerance); });
}

}  // namespace warmfuse::exec::cuda
