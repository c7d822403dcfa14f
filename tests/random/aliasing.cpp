// Writes through views. The oracle gets each as an `index_put` at the view's positions, so it shares no code with them.

#include <fmt/ranges.h>

#include "random/generator.h"

namespace warmfuse::test {

using std::int64_t;

namespace {

struct Write {
  const char* text;
  void (*in_place)(const Tensor& view, const Tensor& other);
  Tensor (*as_value)(const Tensor& old, const Tensor& other);
};
#define WRITE(in_place, as_value)                                                                  \
  Write {                                                                                          \
    #in_place, [](const Tensor& view, [[maybe_unused]] const Tensor& other) { in_place; },         \
        [](const Tensor& old, [[maybe_unused]] const Tensor& other) -> Tensor { return as_value; } \
  }

const auto writes = std::array{
    WRITE(view.copy_(other), other.expand(old.shape())),
    WRITE(view.add_(other), old + other),
    WRITE(view.mul_(other), old* other),
    WRITE(view.zero_(), zeros_like(old)),
    WRITE(view.copy_(flip(view, -1)), flip(old, -1)),
    WRITE(view.add_(view.mul_(other)), (old * other) + (old * other)),
};
#undef WRITE

}  // namespace

Tensor Generator::View::of(const Tensor& base) const {
  Tensor view = base;
  for (const auto& step : steps) view = step(view);
  return view;
}

/// Up to three view ops on a dense tensor. The result has a dimension, and no element twice.
Generator::View Generator::random_view(const Shape& base) {
  View view{.text = "base", .steps = {}};
  Tensor sample = zeros(base);
  const auto then = [&](const std::string& text, const std::function<Tensor(const Tensor&)>& step) {
    view.text += text;
    view.steps.push_back(step);
    sample = step(sample);
  };
  if (chance(20)) then(".flatten()", [](const Tensor& x) { return flatten(x); });
  for (int64_t i = between(0, 3); i > 0; --i) {
    const int64_t axis = between(0, sample.dim() - 1);
    const int64_t size = sample.size(axis);
    const int64_t start = between(0, std::max<int64_t>(size - 1, 0));
    const int64_t choice = between(0, 5);
    if (choice == 0) {
      const Shape order = random_order(sample.dim());
      then(fmt::format(".permute({})", order), [=](const Tensor& x) { return permute(x, order); });
    } else if (choice == 1 && size > 0 && sample.dim() > 1) {
      then(fmt::format(".select({}, {})", axis, start), [=](const Tensor& x) { return select(x, axis, start); });
    } else if (choice == 2 && size > 0 && size % 2 == 0 && sample.dim() < 5) {
      then(fmt::format(".unflatten({}, [2, -1])", axis),
           [=](const Tensor& x) { return unflatten(x, axis, {2, size / 2}); });
    } else if (choice == 3 && axis > 0) {
      const int64_t offset = between(-1, 1);
      then(fmt::format(".diagonal({}, 0, {})", offset, axis),
           [=](const Tensor& x) { return diagonal(x, offset, 0, axis); });
    } else {
      const int64_t end = between(std::min(start + 1, size), size);
      const int64_t step = pick(std::array{1, 1, 2, 3});
      then(fmt::format(".slice({}, {}, {}, {})", axis, start, end, step),
           [=](const Tensor& x) { return slice(x, axis, start, end, step); });
    }
  }
  return view;
}

/// Takes a view of a copy of `x`, writes through up to three others, and then reads the first.
void Generator::write_through_views(Id x) {
  const Shape own = shape(x);
  const View kept = random_view(own);
  std::vector<std::pair<View, Write>> changes;
  std::vector<Id> operands{x};
  std::vector<std::string> texts;
  for (int64_t i = pick(std::array{1, 1, 2, 3}); i > 0; --i) {
    const View view = random_view(own);
    const Write write = pick(writes);
    const Shape written = view.of(zeros(own)).shape();
    changes.emplace_back(view, write);
    texts.push_back(fmt::format("{} where view = {}, other = v[{}]", write.text, view.text, operands.size()));
    operands.push_back(partner(chance(70) ? written : Shape{written.back()}));
  }

  const auto by_views = [=](const Tensors& v) {
    const Tensor base = contiguous(clone(v[0]));
    Tensor result = kept.of(base);
    for (std::size_t i = 0; i < changes.size(); ++i)
      changes[i].second.in_place(changes[i].first.of(base), v[i + 1].to(base.dtype()));
    return result;
  };
  const auto by_positions = [=](const Tensors& v) {
    const Tensor positions = arange(own.numel()).reshape(own);
    Tensor flat = flatten(v[0]);
    for (std::size_t i = 0; i < changes.size(); ++i) {
      const Tensor at = changes[i].first.of(positions);
      flat = index_put(flat, {at}, changes[i].second.as_value(take(flat, at), v[i + 1].to(flat.dtype())));
    }
    return take(flat, kept.of(positions));
  };
  add_with_stand_in(fmt::format("{} of base = clone(v[0]), taken before {}", kept.text, fmt::join(texts, "; ")),
                    operands, by_views, by_positions);
}

}  // namespace warmfuse::test
