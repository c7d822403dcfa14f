// grouped_mm against a matmul for each group.

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "modes.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using Ends = std::vector<std::int64_t>;

Tensor offsets_of(const Ends& ends) { return tensor(ends).to(DType::Int32); }

Tensor group_by_group(const Tensor& a, const Tensor& b, const Ends& ends) {
  const int axis = a.dim() == 3 ? 1 : 0;
  Tensors parts;
  std::int64_t start = 0;
  for (const std::int64_t end : ends) {
    const std::int64_t group = std::ssize(parts);
    parts.push_back(b.dim() == 3   ? matmul(a.slice(0, start, end), b[group])
                    : a.dim() == 3 ? matmul(a[group], b.slice(1, start, end))
                                   : matmul(a.slice(1, start, end), b.slice(0, start, end)));
    start = end;
  }
  if (a.dim() == b.dim()) return stack(parts);
  parts.push_back(zeros(parts[0].shape().with(axis, (axis == 0 ? a : b).size(axis) - start), a.dtype()));
  return cat(parts, axis);
}

/// The shapes of the operands in each form, for a cut dimension of `extent` and two others.
std::vector<std::pair<Shape, Shape>> grouped_forms(std::int64_t groups, std::int64_t extent, std::int64_t m,
                                                   std::int64_t n) {
  return {{{extent, m}, {groups, m, n}}, {{groups, n, m}, {m, extent}}, {{m, extent}, {extent, n}}};
}

/// Small integers, whose products are exact in any order and in bfloat16.
Tensor whole_numbers(const Shape& shape, DType dtype, bool transposed = false) {
  if (!transposed) return randint(-4, 5, shape).to(dtype);
  return whole_numbers(shape.with(-1, shape[-2]).with(-2, shape[-1]), dtype).transpose(-2, -1);
}

void expect_exact_in_each_form(const Ends& ends, std::int64_t extent, std::int64_t m, std::int64_t n, DType dtype,
                               const std::vector<int>& layouts = {0, 1, 2, 3}) {
  for (const auto& [left, right] : grouped_forms(std::ssize(ends), extent, m, n)) {
    for (const int layout : layouts) {
      SCOPED_TRACE(to_string(left) + to_string(right) + std::string(name_of(dtype)) + std::to_string(layout));
      const Tensor a = whole_numbers(left, dtype, layout % 2 == 1);
      const Tensor b = whole_numbers(right, dtype, layout / 2 == 1);
      const Tensor product = grouped_mm(a, b, offsets_of(ends));
      EXPECT_TRUE(product.is_contiguous());
      const DeviceScope on_cpu(Device::cpu());
      expect_close(product, group_by_group(a.to(Device::cpu()), b.to(Device::cpu()), ends), 0);
    }
  }
}

TEST(GroupedMm, IsAMatmulForEachGroupInEveryFormAndLayout) {
  for (const DType dtype : {DType::Float32, DType::Float64})
    expect_exact_in_each_form({0, 1, 68, 68, 73}, 76, 19, 67, dtype);
}

TEST(GroupedMm, SumsSixteenBitsInFloat32) {
  expect_exact_in_each_form({0, 1, 68, 68, 73}, 76, 19, 35, DType::BFloat16);
  expect_exact_in_each_form({3, 8}, 8, 5, 3, DType::Float16, {0});
  const Tensor a = ones({2, 257}, DType::BFloat16);
  const Tensor b = ones({1, 257, 1}, DType::BFloat16);
  expect_close(grouped_mm(a, b, offsets_of({2}), DType::Float32), full({2, 1}, 257.0), 0);
}

TEST(GroupedMm, IsRightWhereThreadsShareAGroupOnCpu) {
  expect_exact_in_each_form({5, 1150, 1150, 1290}, 1300, 530, 150, DType::Float32, {0, 3});
}

TEST(GroupedMm, TakesThinAndEmptyOperands) {
  expect_exact_in_each_form({1, 2, 3}, 3, 1, 1, DType::Float32, {0});
  expect_exact_in_each_form({0, 0}, 4, 2, 3, DType::Float32, {0});
  expect_exact_in_each_form({0, 0}, 0, 2, 3, DType::Float32, {0});
  expect_exact_in_each_form({1, 4}, 4, 0, 3, DType::Float32, {0});
  expect_close(grouped_mm(ones({4, 2}), ones({0, 2, 3}), zeros({0}, DType::Int32)), zeros({4, 3}), 0);
}

TEST(GroupedMm, TwoStacksAreABatchOfMatmuls) {
  const Tensor a = randn({3, 2, 4});
  const Tensor b = randn({3, 4, 5});
  expect_close(grouped_mm(a, b), matmul(a, b), 0);
}

TEST(GroupedMm, KeepsANaNInItsGroup) {
  const Ends ends{3, 4, 9};
  for (const DType dtype : {DType::Float32, DType::BFloat16}) {
    // Rows 3 and 9: a group of its own, and one in none.
    const Tensor is_bad = (arange(10) == 3) | (arange(10) == 9);
    const Tensor x = masked_fill(ones({10, 5}, dtype), is_bad.unsqueeze(1), not_a_number);
    const Tensor w = ones({3, 5, 2}, dtype);
    expect_close(grouped_mm(x, w, offsets_of(ends)), group_by_group(x, w, ends), 0);
    for (const Tensor& a : {x.t(), x.t().contiguous()})
      expect_close(grouped_mm(a, x, offsets_of(ends)), group_by_group(a, x, ends), 0);
  }
}

TEST(GroupedMm, HasTheDerivativesOfItsMatmulsToTheThirdOrder) {
  const Ends ends{2, 2, 5};
  for (const auto& [left, right] : grouped_forms(3, 6, 3, 4)) {
    for (const bool transposed : {false, true}) {
      const Tensor stored = randn(transposed ? right.with(-1, right[-2]).with(-2, right[-1]) : right, DType::Float64);
      const Tensors leaves{randn(left, DType::Float64).requires_grad_(), stored.requires_grad_()};
      const auto orders = [&](bool grouped) {
        const Tensor b = transposed ? leaves[1].transpose(-2, -1) : leaves[1];
        Tensor loss =
            sum(square(grouped ? grouped_mm(leaves[0], b, offsets_of(ends)) : group_by_group(leaves[0], b, ends)));
        Tensors all;
        for (int order = 0; order < 3; ++order) {
          const Tensors found = grad(Tensors{loss}, leaves, {.create_graph = true});
          for (const Tensor& each : found) all.push_back(each.detach());
          loss = sum(square(found[0])) + sum(square(found[1]));
        }
        return all;
      };
      expect_close(jit(orders)(true), by_oracle(orders, false), 1e-11);
    }
  }
}

TEST(GroupedMm, VmapTakesAnyOfItsOperands) {
  const Tensor all_ends = tensor(Ends{2, 2, 5, 0, 4, 6, 1, 2, 3}).reshape({3, 3});
  const auto product = [](const Tensor& a, const Tensor& b, const Tensor& ends) { return grouped_mm(a, b, ends); };
  for (const auto& [left, right] : grouped_forms(3, 6, 3, 4)) {
    for (unsigned mapped = 1; mapped < 8; ++mapped) {
      SCOPED_TRACE(to_string(left) + to_string(right) + std::to_string(mapped));
      Tensors operands{randn(left.inserted(0, 3)), randn(right.inserted(0, 3)), all_ends};
      std::vector<MapDim> dims;
      for (Tensor& operand : operands) {
        dims.push_back((mapped >> dims.size() & 1U) != 0 ? MapDim(0) : std::nullopt);
        if (!dims.back()) operand = operand[0];
      }
      const auto looped = [&] {
        Tensors results;
        for (int i = 0; i < 3; ++i) {
          const auto own = [&](std::size_t at) { return dims[at] ? operands[at][i] : operands[at]; };
          results.push_back(group_by_group(own(0), own(1), own(2).to_vector<std::int64_t>()));
        }
        return stack(results);
      };
      expect_close(vmap(product, {.in_dims = dims})(operands[0], operands[1], operands[2]), by_oracle(looped));
    }
  }
}

TEST(GroupedMm, VmapNestsAndGivesEachExampleItsGradient) {
  const Tensor x = randn({2, 3, 5, 4});
  const Tensor w = randn({2, 4, 3});
  const Tensor ends = sort(randint(0, 6, {2, 3, 2})).values;
  const auto gradient = [&](const Tensor& rows, const Tensor& offs) {
    return func::grad([&](const Tensor& weight) { return sum(square(grouped_mm(rows, weight, offs))); })(w);
  };
  const Tensor found = vmap(vmap(gradient))(x, ends);
  for (int i = 0; i < 6; ++i)
    expect_close(found[i / 3][i % 3], by_oracle(gradient, x[i / 3][i % 3], ends[i / 3][i % 3]));
}

TEST(GroupedMm, AutocastRoundsItsOperandsAndKeepsTheGradientsFloat32) {
  const Tensor x = random_leaf({6, 4});
  const Tensor w = random_leaf({2, 4, 3});
  const Tensor expected = grouped_mm(x.to(DType::BFloat16), w.to(DType::BFloat16), offsets_of({2, 6}));
  const Autocast autocast;
  const Tensor found = grouped_mm(x, w, offsets_of({2, 6}));
  expect_close(found, expected, 0);
  expect_close(grad(Tensors{sum(found)}, {x, w}), grad(Tensors{sum(expected)}, {x, w}), 0);
}

TEST(GroupedMm, ANewRoutingNeedsNoNewCore) {
  const Tensor w = random_leaf({4, 8, 8});
  const auto body = [&](const Tensor& x, const Tensor& ends) {
    return grad(Tensors{sum(tanh(grouped_mm(x, w, ends)))}, {w})[0];
  };
  const auto step = jit(body);
  for (int i = 0; i < 6; ++i) {
    const Tensor x = randn({20, 8});
    const Tensor ends = sort(randint(0, 21, {4})).values.clone();
    expect_close(step(x, ends), by_oracle(body, x, ends));
  }
  EXPECT_EQ(step.stats().misses, 1);
  EXPECT_EQ(step.stats().hits, 5);
}

TEST(GroupedMm, ExamplesThatShareTheExpertsAreBatched) {
  const Tensor w = random_leaf({3, 16, 16});
  const Tensor x = randn({40, 4, 16});
  const Tensor ends = sort(randint(0, 5, {40, 3})).values;
  const auto body = [&] {
    Tensors losses;
    for (int i = 0; i < 40; ++i) losses.push_back(sum(tanh(grouped_mm(tanh(x[i]), w, ends[i]))));
    return grad(Tensors{sum(stack(losses))}, {w})[0];
  };
  const Tensor expected = by_oracle(body);
  const std::int64_t before = stats().matmul_launches;
  expect_close(jit(body)(), expected);
  EXPECT_EQ(stats().matmul_launches - before, 2);
}

TEST(GroupedMm, BadOffsetsAreAnErrorAndChangeNoParameter) {
  const std::int64_t enormous = std::int64_t{1} << 62;
  for (const auto& [left, right] : grouped_forms(2, 6, 3, 4)) {
    const Tensor a = randn(left);
    const Tensor b = random_leaf(right);
    const Tensor before = b.detach().clone();
    optim::SGD optimizer({b}, {.lr = 0.1});
    const auto step = jit([&](const Tensor& ends) {
      optimizer.zero_grad();
      sum(grouped_mm(a, b, ends)).backward();
      optimizer.step();
    });
    for (const Ends& ends : {Ends{4, 2}, Ends{-1, 3}, Ends{2, 7}, Ends{-enormous, enormous}, Ends{enormous, -enormous}})
      expect_error([&] { step(tensor(ends)); }, "grouped_mm: an offset is negative, less than the one before it, or");
    expect_close(b.detach(), before, 0);
  }
}

TEST(GroupedMm, RefusesOperandsThatDoNotFit) {
  const Tensor x = ones({6, 4});
  const Tensor w = ones({2, 4, 3});
  const Tensor ends = offsets_of({2, 6});
  expect_error([&] { grouped_mm(x, w); }, "needs offs");
  expect_error([&] { grouped_mm(x, w, offsets_of({1, 2, 6})); }, "offs has 3 groups, and the stack [2, 4, 3] has 2");
  expect_error([&] { grouped_mm(x, w, ends.to(DType::Float32)); }, "offs is f32[2]");
  expect_error([&] { grouped_mm(x, w, ends.unsqueeze(0)); }, "offs is i32[1, 2]");
  expect_error([&] { grouped_mm(x.t(), w, ends); }, "inner sizes 6 and 4 differ");
  expect_error([&] { grouped_mm(x[0], w, ends); }, "each needs 2 or 3 dimensions");
  expect_error([&] { grouped_mm(x, w.to(DType::Float64), ends); }, "needs one dtype");
  expect_error([&] { grouped_mm(x.to(DType::Int64), w, ends); }, "grouped_mm");
  expect_error([&] { grouped_mm(x, w, ends, DType::BFloat16); }, "cannot have the out_dtype");
  expect_error([&] { grouped_mm(ones({2, 5, 4}), w, ends); }, "take no offs");
  expect_error([&] { grouped_mm(ones({1, 5, 4}), w); }, "differ in their groups");
}

}  // namespace
}  // namespace warmfuse::test
