// The ops that only move elements, and so suit every kind of program.

#include "random/generator.h"

namespace warmfuse::test {

using std::int64_t;

namespace {

const auto moving_forms = std::array{
    FORM(diagonal(v[0], 1, -2, -1)),
    FORM(diag_embed(v[0])),
    FORM(rot90(v[0])),
    FORM(pad(v[0], {1, 2}, PadMode::Reflect)),
    FORM(pad(v[0], {2, 1}, PadMode::Replicate)),
    FORM(pad(v[0], {1, 0, 0, 1}, PadMode::Circular)),
    FORM(unfold(v[0], 2, {.padding = 1, .stride = 2})),
    FORM(pixel_unshuffle(v[0], 2)),
    FORM(interpolate(v[0], {.scale_factor = {1.5}})),
};

}  // namespace

void Generator::rearrange(Id x) {
  (this->*pick(std::array{&Generator::regroup, &Generator::regroup, &Generator::reorder, &Generator::stretch,
                          &Generator::cut, &Generator::join, &Generator::look_up, &Generator::overwrite,
                          &Generator::move_elements, &Generator::write_through_views}))(x);
}

/// Merges, splits or shuffles the sizes.
void Generator::regroup(Id x) {
  Shape to = shape(x);
  const int64_t axis = between(0, to.size() - 1);
  const int64_t factor = between(1, 4);
  if (chance(50)) {
    to = shuffled(to);
  } else if (axis > 0 && chance(50)) {
    to = to.with(axis - 1, to[axis - 1] * to[axis]).erased(axis);
  } else if (to[axis] % factor == 0) {
    to = to.with(axis, to[axis] / factor).inserted(axis + between(0, 1), factor);
  }
  add(fmt::format("reshape(v[0], {})", to), {x}, [=](const Tensors& v) { return reshape(v[0], to); });
}

void Generator::reorder(Id x) {
  const int64_t axis = random_axis(x);
  const Shape order = random_order(rank(x));
  const int64_t choice = between(0, 5);
  if (choice == 0) {
    add(fmt::format("flip(v[0], {})", axis), {x}, [=](const Tensors& v) { return flip(v[0], axis); });
  } else if (choice == 1) {
    add(fmt::format("roll(v[0], 1, {})", axis), {x}, [=](const Tensors& v) { return roll(v[0], 1, axis); });
  } else {
    add(fmt::format("permute(v[0], {})", order), {x}, [=](const Tensors& v) { return permute(v[0], order); });
  }
}

void Generator::stretch(Id x) {
  if (chance(30)) {
    const int64_t along = random_axis(x);
    const Shape times = Shape::filled(rank(x), 1).with(along, 2);
    if (chance(50)) {
      add(fmt::format("repeat(v[0], {})", times), {x}, [=](const Tensors& v) { return repeat(v[0], times); });
    } else {
      add(fmt::format("repeat_interleave(v[0], 3, {})", along), {x},
          [=](const Tensors& v) { return repeat_interleave(v[0], 3, along); });
    }
    return;
  }
  const int64_t axis = between(0, rank(x));
  const Shape to = shape(x).inserted(axis, random_size());
  if (!fits(to.numel())) return;
  add(fmt::format("expand(unsqueeze(v[0], {}), {})", axis, to), {x},
      [=](const Tensors& v) { return expand(unsqueeze(v[0], axis), to); });
}

void Generator::cut(Id x) {
  const int64_t axis = random_axis(x);
  const int64_t size = shape(x)[axis];
  if (size == 0) return;
  const int64_t start = between(0, size - 1);
  const int64_t end = between(start + (chance(5) ? 0 : 1), size);
  const int64_t step = pick(std::array{1, 1, 2, 3});
  const int64_t choice = between(0, 3);
  if (choice == 0) {
    add(fmt::format("select(v[0], {}, {})", axis, start), {x},
        [=](const Tensors& v) { return select(v[0], axis, start); });
  } else if (choice == 1) {
    const int64_t part_size = (size + 2) / 3;
    for (std::size_t part = 0; static_cast<int64_t>(part) * part_size < size; ++part) {
      add(fmt::format("split(v[0], {}, {})[{}]", part_size, axis, part), {x},
          [=](const Tensors& v) { return split(v[0], part_size, axis)[part]; });
    }
  } else {
    add(fmt::format("slice(v[0], {}, {}, {}, {})", axis, start, end, step), {x},
        [=](const Tensors& v) { return slice(v[0], axis, start, end, step); });
  }
}

void Generator::join(Id x) {
  const int64_t axis = random_axis(x);
  const Shape own = shape(x);
  const int64_t choice = between(0, 3);
  if (choice == 0) {
    add(fmt::format("stack([v[0], v[1]], {})", axis + 1), {x, partner(own)},
        [=](const Tensors& v) { return stack(v, axis + 1); });
  } else if (choice == 1) {
    const int64_t before = between(shape(x).back() > 0 ? -1 : 0, 2);
    add(fmt::format("pad(v[0], [{}, 1], 1)", before), {x}, [=](const Tensors& v) { return pad(v[0], {before, 1}, 1); });
  } else {
    const auto matches = [&](const Shape& other) {
      return other.size() == own.size() && other.with(axis, own[axis]) == own;
    };
    const Id y = partner(matches, own.with(axis, between(0, 5)));
    if (choice == 2)
      add(fmt::format("cat([v[0], v[1]], {})", axis), {x, y}, [=](const Tensors& v) { return cat(v, axis); });
    if (choice == 3)
      add(fmt::format("cat([v[0], v[1], v[2]], {})", axis), {y, x, y}, [=](const Tensors& v) { return cat(v, axis); });
  }
}

void Generator::look_up(Id x) {
  const int64_t axis = random_axis(x);
  const Shape own = shape(x);
  const Shape found = own.with(axis, random_size());
  if (own[axis] == 0 || !fits(found.numel())) return;
  if (own.size() == 2 && axis == 0 && chance(50)) {
    add("embedding(v[1], v[0], padding_idx = 0)", {x, index_input({2, found[0]}, own[0])},
        [](const Tensors& v) { return embedding(v[1], v[0], 0); });
  } else if (chance(50)) {
    add(fmt::format("gather(v[0], {}, v[1])", axis), {x, index_input(found, own[axis])},
        [=](const Tensors& v) { return gather(v[0], axis, v[1]); });
  } else {
    add(fmt::format("index_select(v[0], {}, v[1])", axis), {x, index_input({found[axis]}, own[axis])},
        [=](const Tensors& v) { return index_select(v[0], axis, v[1]); });
  }
}

/// The rarer ways, and writes at indices, some of which are equal.
void Generator::move_elements(Id x) {
  const Shape own = shape(x);
  const int64_t axis = random_axis(x);
  const Shape written = own.with(axis, between(1, 4));
  const int64_t choice = own[axis] == 0 ? 0 : between(0, 4);
  if (choice <= 1) {
    add(pick(moving_forms), {x});
  } else if (choice == 2) {
    add(fmt::format("scatter(v[0], {}, v[1], v[2])", axis), {x, index_input(written, own[axis]), partner(written)},
        [=](const Tensors& v) { return scatter(v[0], axis, v[1], v[2].to(v[0].dtype())); });
  } else if (choice == 3) {
    add(fmt::format("clone(v[0]).index_copy_({}, v[1], v[2])", axis),
        {x, index_input({written[axis]}, own[axis]), partner(written)},
        [=](const Tensors& v) -> Tensor { return clone(v[0]).index_copy_(axis, v[1], v[2].to(v[0].dtype())); });
  } else {
    add(FORM(masked_scatter(v[0], v[1] > 0, v[2].to(v[0].dtype()))), {x, index_input(own, 2), partner(own)});
  }
}

void Generator::overwrite(Id x) {
  const int64_t axis = random_axis(x);
  const int64_t start = between(0, shape(x)[axis]);
  const int64_t end = between(start, shape(x)[axis]);
  if (rank(x) >= 2 && chance(40)) {
    const bool lower = chance(50);
    add(fmt::format("{}(v[0], {})", lower ? "tril" : "triu", start - 1), {x},
        [=](const Tensors& v) { return (lower ? tril : triu)(v[0], start - 1); });
  } else {
    add(fmt::format("clone(v[0]).assign_slice_({}, {}, {}, v[1])", axis, start, end),
        {x, partner(shape(x).with(axis, end - start))},
        [=](const Tensors& v) -> Tensor { return clone(v[0]).assign_slice_(axis, start, end, v[1]); });
  }
}

}  // namespace warmfuse::test
