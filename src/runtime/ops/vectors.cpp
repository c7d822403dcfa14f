#include "warmfuse/ops/vectors.h"

#include "runtime/ops/common.h"
#include "warmfuse/ops/creation.h"
#include "warmfuse/ops/elementwise.h"
#include "warmfuse/ops/functional.h"
#include "warmfuse/ops/indexing.h"
#include "warmfuse/ops/layout.h"
#include "warmfuse/ops/reduction.h"

namespace warmfuse {

using namespace ops;

namespace {

constexpr std::string_view bag_op = "embedding_bag";

/// Where each bag starts, and then where the last one ends.
Tensor bag_bounds(const Tensor& indices, const Tensor& offsets, bool include_last_offset) {
  if (indices.dim() == 2 && !offsets.defined()) return arange(indices.size(0) + 1) * indices.size(1);
  if (indices.dim() != 1 || !offsets.defined() || offsets.dim() != 1 || (include_last_offset && offsets.numel() == 0))
    fail("{}: takes a matrix of indices, or a vector of them and a vector of offsets", bag_op);
  const Tensor given = compute([&] { return cast(index_value(bag_op, offsets), DType::Int64); });
  const Tensor ended = pad(given, {0, 1}, indices.numel());
  const Tensor in_order = (given <= ended.slice(0, 1)) & all(given.slice(0, 0, 1) == 0);
  require("embedding_bag: the offsets must start at 0, and rise to at most the number of indices", in_order);
  return include_last_offset ? given : ended;
}

/// The greatest of each column in each bag. Two stable sorts bring it to the start of its bag.
Tensor bag_maxima(const Tensor& rows, const Tensor& counts, const Tensor& bags, const Tensor& starts) {
  const Tensor padded = pad(where(counts, rows, -infinity), {0, 0, 0, 1});  // For empty bags at the end.
  const Tensor by_value = argsort(padded, 0, true);
  const Tensor bag_of_row = pad(bags, {0, 1}, starts.numel()).unsqueeze(1).expand(padded.shape());
  const Tensor by_bag = argsort(gather(bag_of_row, 0, by_value), 0);
  return gather(padded, 0, gather(by_value, 0, index_select(by_bag, 0, starts)));
}

}  // namespace

Tensor normalize(const Tensor& x, double p, const Dims& dim, double eps) {
  return record([&] {
    const Tensor wide = compute([&] { return widen(floating_value("normalize", x)); });
    return (wide / clamp_min(norm(wide, p, dim, true), eps)).to(autocast_range(x).dtype());
  });
}

Tensor cosine_similarity(const Tensor& a, const Tensor& b, std::int64_t dim, double eps) {
  constexpr std::string_view op = "cosine_similarity";
  const Operand first = a;
  const Operand second = b;
  const Joint joint = join(op, {&first, &second});
  if (!is_floating(joint.dtype)) fail("{}: needs floating-point tensors, got {}", op, joint.dtype);
  return record([&] {
    const auto direction = [&](const Tensor& x) {
      const Tensor wide = x.to(widened(joint.dtype)).expand(joint.shape);
      const Tensor length = norm(wide, 2, dim, true);
      const Tensor fixed = length.detach();  // As in PyTorch, the gradient does not see the limit.
      return wide / (clamp_min(fixed, eps) + (length - fixed));
    };
    const Tensor along = direction(a);
    return sum(along * direction(b), dim).to(joint.dtype);
  });
}

Tensor pairwise_distance(const Tensor& a, const Tensor& b, double p, double eps, bool keepdim) {
  broadcast_shapes("pairwise_distance", shape_of("pairwise_distance", a), shape_of("pairwise_distance", b));
  return record([&] { return norm(a - b + eps, p, -1, keepdim); });
}

Tensor bilinear(const Tensor& a, const Tensor& b, const Tensor& weight, const Tensor& bias) {
  constexpr std::string_view op = "bilinear";
  const Shape table = shape_of(op, weight);
  const Shape left = shape_of(op, a);
  const int last = left.size() - 1;
  if (table.size() != 3 || left.empty() || left.back() != table[1] || shape_of(op, b) != left.with(last, table[2]))
    fail("{}: the inputs {} and {} do not fit the weight {}, which is [out, A, B]", op, left, shape_of(op, b), table);
  if (bias.defined() && bias.shape() != Shape{table[0]})
    fail("{}: the bias is {}, and must be [{}]", op, bias.shape(), table[0]);
  return record([&] {
    const std::int64_t rows = left.product(0, last);
    const Tensor halves = linear(b, weight.reshape({table[0] * table[1], table[2]}));
    const Tensor terms = halves.reshape({rows, table[0], table[1]}) * a.reshape({rows, 1, table[1]});
    const Tensor result = sum(terms, 2).reshape(left.with(last, table[0]));
    return bias.defined() ? result + bias : result;
  });
}

Tensor embedding_bag(const Tensor& indices, const Tensor& weight, const Tensor& offsets,
                     const Tensor& per_sample_weights, const EmbeddingBagOptions& options) {
  const std::int64_t total = shape_of(bag_op, indices).numel();
  if (per_sample_weights.defined() && (options.mode != BagMode::Sum || per_sample_weights.shape() != indices.shape()))
    fail("{}: per_sample_weights are only for a sum, and must be {}, as the indices are", bag_op, indices.shape());
  const DeviceScope beside(indices.device());
  return record([&] {
    const Tensor flat = indices.reshape({total});
    const Tensor found = embedding(flat, weight, options.padding_idx, options.sparse);
    const Tensor rows = found.to(widened(found.dtype()));
    const Tensor bounds = bag_bounds(indices, offsets, options.include_last_offset);
    const std::int64_t count = bounds.numel() - 1;
    // Indices past the last bound go to one more bag, which is dropped.
    const Tensor marks =
        index_add(zeros({total + 1}, DType::Int64), 0, bounds.slice(0, 1), ones({count}, DType::Int64));
    const Tensor bags = cumsum(marks, 0).slice(0, 0, total);
    const auto sums_of = [&](const Tensor& x) {
      return index_add(zeros({count + 1, x.size(1)}, x.dtype()), 0, bags, x).slice(0, 0, count);
    };
    const std::int64_t table = weight.size(0);
    const Tensor counts = (flat != (options.padding_idx ? (*options.padding_idx + table) % table : -1)).unsqueeze(1);
    const Tensor sizes = sums_of(counts.to(DType::Int64));
    if (options.mode == BagMode::Max)
      return where(sizes > 0, bag_maxima(rows, counts, bags, bounds.slice(0, 0, count)), 0).to(weight.dtype());
    const Tensor terms = per_sample_weights.defined() ? rows * per_sample_weights.reshape({total, 1}) : rows;
    const Tensor sums = sums_of(where(counts, terms, 0));
    return (options.mode == BagMode::Mean ? sums / clamp_min(sizes, 1) : sums).to(weight.dtype()).clone();
  });
}

}  // namespace warmfuse
