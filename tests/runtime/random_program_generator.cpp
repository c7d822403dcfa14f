// Grows a RandomProgram one op at a time. The oracle runs each new op, and an ill-conditioned one is dropped.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "random_program.h"
#include "runtime/check.h"
#include "support/error.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using Id = RandomProgram::Id;
using Apply = std::function<Tensor(const Tensors&)>;
using std::int64_t;

constexpr double largest_value = 40;
/// How far a value stays from where an op jumps.
constexpr double margin = 2e-4;

struct Form {
  const char* text;
  Tensor (*apply)(const Tensors& v);
};

// Forms are defined and smooth everywhere.
#define FORM(expression)                                               \
  Form {                                                               \
    #expression, [](const Tensors& v) -> Tensor { return expression; } \
  }

const auto unary_forms = std::array{
    FORM(-v[0]),
    FORM(v[0] * 0.75),
    FORM(v[0] + 0.5),
    FORM(1 - v[0]),
    FORM(square(v[0])),
    FORM(tanh(v[0])),
    FORM(sigmoid(v[0])),
    FORM(exp(v[0] * 0.25)),
    FORM(erf(v[0])),
    FORM(sin(v[0])),
    FORM(gelu(v[0])),
    FORM(silu(v[0])),
    FORM(log1p(v[0] * v[0])),
    FORM(rsqrt(v[0] * v[0] + 1)),
    FORM(clone(v[0])),
    FORM(v[0].detach()),
    FORM(dropout(v[0], 0.25)),
    FORM(v[0].to(DType::Float64).to(v[0].dtype())),
    FORM(ones_like(v[0])),
    FORM(v[0] + arange(v[0].numel(), v[0].dtype()).reshape(v[0].shape()) % 3),
};
const auto binary_forms = std::array{
    FORM(v[0] + v[1]),
    FORM(v[1] + v[0]),
    FORM(v[0] - v[1]),
    FORM(v[0] * v[1]),
    FORM(v[1] * v[0]),
    FORM(v[0] / (v[1] * v[1] + 1)),
    FORM(lerp(v[0], v[1], 0.25)),
    FORM(checkpoint(std::function<Tensor()>([&] { return tanh(v[0]) * v[1]; }))),
};
// These jump or bend where v[0] - v[1] is 0.
const auto comparing_forms = std::array{
    FORM(relu(v[0] - v[1])),
    FORM(abs(v[0] - v[1])),
    FORM(maximum(v[0], v[1])),
    FORM(minimum(v[0], v[1])),
    FORM(where(v[0] < v[1], v[0] * 2, v[1])),
    FORM((v[0] > v[1]) * v[0]),
    FORM(v[0] * sum(v[0] < v[1], -1, true).to(DType::Int32) * 0.125),
};
#undef FORM

class Generator {
 public:
  explicit Generator(std::uint64_t seed) : engine_(seed) {
    program_.seed = seed;
    program_.dtype = chance(25) ? DType::Float64 : DType::Float32;
    // Few distinct sizes make shapes coincide, which is where a fuser can confuse them.
    const bool large = chance(10);
    most_elements_ = large ? 150000 : 10000;
    for (int64_t& size : sizes_) {
      size = large ? pick(std::array{2, 3, 31, 64, 100, 129, 257, 600})
                   : pick(std::array{1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33, 67});
    }
    if (chance(5)) sizes_[0] = 0;
  }

  RandomProgram run() {
    real_input(random_shape(between(1, 4)), true);
    const int64_t steps = between(2, 24);
    for (int64_t i = 0; i < steps; ++i) grow();
    // Whatever nothing uses is an output, and a few values that are also used.
    for (const Id id : reals_) {
      const bool computed = !program_.values[id].make;
      if (id == reals_.back() || (computed && chance(uses_[id] == 0 ? 90 : 12))) program_.outputs.push_back(id);
    }
    program_.order = pick(std::array{0, 1, 1, 1, 2});
    program_.updates = chance(40);
    return program_;
  }

 private:
  // Draws. The standard's distributions differ between libraries, so these use the engine alone.

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool chance(int percent) { return between(0, 99) < percent; }
  template <class Items>
  typename Items::value_type pick(const Items& items) {
    return items[static_cast<std::size_t>(between(0, std::ssize(items) - 1))];
  }
  Shape random_shape(int64_t rank) {
    Shape shape;
    for (int64_t i = 0; i < rank; ++i) shape.push_back(pick(sizes_));
    while (shape.numel() > most_elements_) *std::ranges::max_element(shape) = 2;
    return shape;
  }
  Shape shuffled(Shape items) {
    for (int64_t i = items.size() - 1; i > 0; --i) std::swap(items[i], items[between(0, i)]);
    return items;
  }
  Shape random_order(int rank) {
    Shape order = Shape::filled(rank, 0);
    std::iota(order.begin(), order.end(), 0);
    return shuffled(order);
  }
  /// The last axis half of the time, as in real models.
  int64_t random_axis(Id x) { return chance(40) ? rank(x) - 1 : between(0, rank(x) - 1); }
  /// Mostly a recent value, so that chains form.
  Id random_value() { return chance(65) ? reals_.back() : pick(reals_); }

  // Values.

  Shape shape(Id id) const { return tensors_[id].shape(); }
  int rank(Id id) const { return tensors_[id].dim(); }

  Id keep(RandomProgram::Value value, const Tensor& result) {
    for (const Id operand : value.operands) ++uses_[operand];
    value.text += fmt::format("  // {}", result.shape());
    program_.values.push_back(std::move(value));
    tensors_.push_back(result);
    uses_.push_back(0);
    if (is_floating(result.dtype())) reals_.push_back(tensors_.size() - 1);
    return tensors_.size() - 1;
  }

  /// Inputs that are not parameters may be strided.
  Id real_input(const Shape& wanted, bool is_parameter) {
    const bool reversed = !is_parameter && chance(30);
    Shape stored = wanted;
    Shape order = Shape::filled(wanted.size(), 0);
    std::iota(order.begin(), order.end(), 0);
    if (reversed) {
      std::ranges::reverse(stored);
      std::ranges::reverse(order);
    }
    std::vector<double> data(static_cast<std::size_t>(wanted.numel()));
    for (double& value : data) value = static_cast<double>(between(-1500000, 1500000)) * 1e-6;
    const auto make = [=](DType dtype) {
      const Tensor dense =
          dtype == DType::Float64 ? tensor(data, stored) : tensor(std::vector<float>(data.begin(), data.end()), stored);
      return reversed ? dense.permute(order) : dense;
    };
    const char* layout = reversed ? "column-major input" : "input";
    return keep({.text = is_parameter ? "parameter" : layout, .make = make, .is_parameter = is_parameter},
                make(program_.dtype));
  }

  Id index_input(const Shape& wanted, int64_t bound) {
    std::vector<int64_t> data(static_cast<std::size_t>(wanted.numel()));
    for (int64_t& value : data) value = between(0, bound - 1);
    const auto make = [=](DType) { return tensor(data, wanted); };
    return keep({.text = fmt::format("indices below {}", bound), .make = make}, make(DType::Int64));
  }

  /// An earlier value whose shape `fits`, or else a new input of shape `fresh`.
  Id partner(const std::function<bool(const Shape&)>& fits, const Shape& fresh) {
    std::vector<Id> found;
    std::ranges::copy_if(reals_, std::back_inserter(found), [&](Id id) { return fits(shape(id)); });
    return found.size() > 1 && chance(70) ? pick(found) : real_input(fresh, chance(70));
  }
  Id partner(const Shape& wanted) {
    return partner([&](const Shape& other) { return other == wanted; }, wanted);
  }

  /// A value that broadcasts against `x`.
  Id broadcast_partner(Id x) {
    const Shape own = shape(x);
    Shape fresh;
    for (int64_t i = chance(50) ? 0 : between(0, own.size()); i < own.size(); ++i)
      fresh.push_back(chance(25) ? 1 : own[i]);
    const auto fits = [&](const Shape& other) {
      int64_t elements = 1;
      for (int i = 1; i <= std::max(own.size(), other.size()); ++i) {
        const int64_t a = i <= own.size() ? own[own.size() - i] : 1;
        const int64_t b = i <= other.size() ? other[other.size() - i] : 1;
        if (a != b && a != 1 && b != 1) return false;
        elements *= std::max(a, b);
      }
      return elements <= most_elements_;
    };
    return partner(fits, fresh);
  }

  /// Keeps the op unless its result is too large in size or in magnitude. `text` calls the operands v[0], v[1], ...
  void add(std::string text, const std::vector<Id>& operands, const Apply& apply, bool reads = false) {
    Tensors tensors;
    for (const Id operand : operands) {
      const std::string name = fmt::format("v[{}]", tensors.size());
      for (std::size_t at = text.find(name); at != std::string::npos; at = text.find(name)) {
        text.replace(at, name.size(), fmt::format("v{}", operand));
      }
      tensors.push_back(tensors_[operand]);
    }
    const Tensor result = apply(tensors);
    if (result.numel() > most_elements_ || result.dim() > 5 || !all(abs(result) < largest_value).item<bool>()) return;
    keep({.text = std::move(text), .apply = apply, .operands = operands, .reads = reads}, result);
  }

  // Ops.

  void grow() {
    using Step = void (Generator::*)(Id);
    const Id x = random_value();
    if (rank(x) == 0 || chance(40)) {
      const auto steps =
          std::to_array<Step>({&Generator::unary, &Generator::binary, &Generator::binary, &Generator::compare});
      (this->*pick(steps))(x);
      return;
    }
    const auto steps = std::to_array<Step>(
        {&Generator::reduce, &Generator::reduce, &Generator::reduce, &Generator::normalise, &Generator::choose,
         &Generator::regroup, &Generator::regroup, &Generator::reorder, &Generator::stretch, &Generator::cut,
         &Generator::join, &Generator::multiply, &Generator::multiply, &Generator::attend, &Generator::look_up,
         &Generator::scatter, &Generator::overwrite, &Generator::feed_forward});
    (this->*pick(steps))(x);
    // What follows a view or a reduction may share a loop with what came before it.
    if (chance(40)) binary(reals_.back());
  }

  void unary(Id x) {
    if (chance(6)) {
      const auto read = [](const Tensors& v) { return std::isnan(sum(v[0]).item<double>()) ? -v[0] : v[0] * 0.5; };
      add("isnan(sum(v[0]).item()) ? -v[0] : v[0] * 0.5", {x}, read, true);
      return;
    }
    const Form form = pick(unary_forms);
    add(form.text, {x}, form.apply);
  }

  void binary(Id x) {
    const Form form = pick(binary_forms);
    add(form.text, {x, broadcast_partner(x)}, form.apply);
  }

  void compare(Id x) {
    const Form form = pick(comparing_forms);
    const Id y = broadcast_partner(x);
    if (all(abs(tensors_[x] - tensors_[y]) > margin).item<bool>()) add(form.text, {x, y}, form.apply);
  }

  void reduce(Id x) {
    Shape axes = {random_axis(x)};
    if (chance(40)) {
      axes = random_order(rank(x));
      while (axes.size() > 1 && chance(60)) axes = axes.erased(0);
    }
    const bool keepdim = chance(60);
    const auto call = [&](const char* name) { return fmt::format("{}(v[0], {}, keepdim = {})", name, axes, keepdim); };
    const int64_t choice = tensors_[x].numel() == 0 ? 0 : between(0, 6);
    if (choice <= 1) {
      add(call("sum"), {x}, [=](const Tensors& v) { return sum(v[0], axes, keepdim); });
    } else if (choice <= 3) {
      add(call("mean"), {x}, [=](const Tensors& v) { return mean(v[0], axes, keepdim); });
    } else if (choice == 4) {
      add(call("var"), {x}, [=](const Tensors& v) { return var(v[0], axes, 0, keepdim); });
    } else if (choice == 5) {
      add(call("logsumexp"), {x}, [=](const Tensors& v) { return logsumexp(v[0], axes, keepdim); });
    } else {
      add("v[0] - " + fmt::format("mean(v[0], {}, keepdim = true)", axes), {x},
          [=](const Tensors& v) { return v[0] - mean(v[0], axes, true); });
    }
  }

  void normalise(Id x) {
    const int64_t axis = random_axis(x);
    const Shape last = {shape(x).back()};
    const int64_t choice = tensors_[x].numel() == 0 ? 0 : between(0, 4);
    if (choice == 0) {
      add(fmt::format("cumsum(v[0], {})", axis), {x}, [=](const Tensors& v) { return cumsum(v[0], axis); });
    } else if (choice == 1) {
      add(fmt::format("softmax(v[0], {})", axis), {x}, [=](const Tensors& v) { return softmax(v[0], axis); });
    } else if (choice == 2) {
      add(fmt::format("log_softmax(v[0], {})", axis), {x}, [=](const Tensors& v) { return log_softmax(v[0], axis); });
    } else if (choice == 3) {
      add("layer_norm(v[0], v[1], v[2], eps = 0.5)", {x, partner(last), partner(last)},
          [=](const Tensors& v) { return layer_norm(v[0], last, v[1], v[2], 0.5); });
    } else {
      add("rms_norm(v[0], v[1], eps = 0.5)", {x, partner(last)},
          [=](const Tensors& v) { return rms_norm(v[0], last, v[1], 0.5); });
    }
  }

  /// Ops that pick elements by their order, where the three largest of each line are well apart.
  void choose(Id x) {
    const int64_t axis = random_axis(x);
    const int64_t count = std::min<int64_t>(shape(x)[axis], 3);
    if (count == 0) return;
    const Tensor top = topk(tensors_[x], count, axis).values;
    if (!all(top.slice(axis, 0, -1) - top.slice(axis, 1) > margin).item<bool>()) return;
    const int64_t choice = between(0, 3);
    if (choice == 0) {
      add(fmt::format("amax(v[0], {}, keepdim = true)", axis), {x},
          [=](const Tensors& v) { return amax(v[0], axis, true); });
    } else if (choice == 1) {
      add(fmt::format("amin(-v[0], {})", axis), {x}, [=](const Tensors& v) { return amin(-v[0], axis); });
    } else if (choice == 2 || count == 1) {
      add(fmt::format("max(v[0], {}).values", axis), {x}, [=](const Tensors& v) { return max(v[0], axis).values; });
    } else {
      add(fmt::format("topk(v[0], 2, {}).values", axis), {x},
          [=](const Tensors& v) { return topk(v[0], 2, axis).values; });
    }
  }

  /// Merges, splits or shuffles the sizes.
  void regroup(Id x) {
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

  void reorder(Id x) {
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

  void stretch(Id x) {
    const int64_t axis = between(0, rank(x));
    const Shape to = shape(x).inserted(axis, pick(sizes_));
    if (to.numel() > most_elements_) return;
    add(fmt::format("expand(unsqueeze(v[0], {}), {})", axis, to), {x},
        [=](const Tensors& v) { return expand(unsqueeze(v[0], axis), to); });
  }

  void cut(Id x) {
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

  void join(Id x) {
    const int64_t axis = random_axis(x);
    const Shape own = shape(x);
    const int64_t choice = between(0, 3);
    if (choice == 0) {
      add(fmt::format("stack([v[0], v[1]], {})", axis + 1), {x, partner(own)},
          [=](const Tensors& v) { return stack(v, axis + 1); });
    } else if (choice == 1) {
      const int64_t before = between(0, 2);
      add(fmt::format("pad(v[0], [{}, 1], 0.5)", before), {x},
          [=](const Tensors& v) { return pad(v[0], {before, 1}, 0.5); });
    } else {
      const auto fits = [&](const Shape& other) {
        return other.size() == own.size() && other.with(axis, own[axis]) == own;
      };
      const Id y = partner(fits, own.with(axis, between(0, 5)));
      if (choice == 2)
        add(fmt::format("cat([v[0], v[1]], {})", axis), {x, y}, [=](const Tensors& v) { return cat(v, axis); });
      if (choice == 3)
        add(fmt::format("cat([v[0], v[1], v[2]], {})", axis), {y, x, y},
            [=](const Tensors& v) { return cat(v, axis); });
    }
  }

  /// A matmul, scaled to keep values moderate, and mostly followed by an elementwise tail.
  void multiply(Id x) {
    const Shape own = shape(x);
    const int64_t inner = own.back();
    const int64_t columns = pick(sizes_);
    if (own.product(0, own.size() - 1) * std::max(columns, inner) > 4 * most_elements_) return;
    const double scale = 1 / std::sqrt(std::max(static_cast<double>(inner), 1.0));
    const int64_t choice = own.size() == 1 ? between(0, 1) : between(0, 3);
    if (choice == 0) {
      add(fmt::format("linear(v[0] * {:.3}, v[1], v[2])", scale), {x, partner({columns, inner}), partner({columns})},
          [=](const Tensors& v) { return linear(v[0] * scale, v[1], v[2]); });
    } else if (choice == 1) {
      add("matmul(v[0], v[1])", {x, partner({inner, columns})}, [](const Tensors& v) { return matmul(v[0], v[1]); });
    } else if (choice == 2) {
      add(fmt::format("matmul(v[0], transpose(v[1])) * {:.3}", scale), {x, partner(own.with(own.size() - 2, columns))},
          [=](const Tensors& v) { return matmul(v[0], transpose(v[1], -1, -2)) * scale; });
    } else {
      add("matmul(transpose(v[0]), v[1])", {x, partner(own.with(own.size() - 1, columns))},
          [](const Tensors& v) { return matmul(transpose(v[0], -1, -2), v[1]); });
    }
    if (chance(30)) binary(reals_.back());
    if (chance(50)) unary(reals_.back());
  }

  /// Two linear layers with other ops between, mostly on enough rows to pass through them in tiles.
  void feed_forward(Id x) {
    using Step = void (Generator::*)(Id);
    const auto project = [&](Id from, int64_t columns) {
      const int64_t inner = shape(from).back();
      const double scale = 1 / std::sqrt(std::max(static_cast<double>(inner), 1.0));
      add(fmt::format("linear(v[0], v[1], v[2]) * {:.3}", scale), {from, partner({columns, inner}), partner({columns})},
          [=](const Tensors& v) { return linear(v[0], v[1], v[2]) * scale; });
    };
    if (shape(x).product(0, rank(x) - 1) < 48) x = partner({pick(std::array{1, 2}), 48, between(1, 9)});
    const int64_t width = shape(x).back();
    if (shape(x).numel() > most_elements_ || width > 100) return;
    if (chance(40)) project(x, width + 5);
    project(x, width + 5);
    const auto steps =
        std::to_array<Step>({&Generator::unary, &Generator::unary, &Generator::binary, &Generator::binary,
                             &Generator::normalise, &Generator::cut, &Generator::join, &Generator::reorder});
    for (int64_t i = between(1, 3); i > 0 && rank(reals_.back()) > 0; --i) (this->*pick(steps))(reals_.back());
    if (rank(reals_.back()) > 0) project(reals_.back(), width);
  }

  void attend(Id query) {
    const Shape own = shape(query);
    const int64_t keys = pick(sizes_);
    if (own.size() < 2 || own.numel() * keys == 0) return;
    // A large query saturates the softmax, whose gradient is then a difference of large and nearly equal sums.
    if (!all(abs(tensors_[query]) < 4).item<bool>()) return;
    const Shape key_shape = own.with(own.size() - 2, keys);
    const Shape value_shape = chance(70) ? key_shape : key_shape.with(own.size() - 1, between(1, 20));
    if (std::max(own.numel() / own.back() * keys, key_shape.numel()) > most_elements_) return;
    const bool is_causal = chance(50);
    add(fmt::format("scaled_dot_product_attention(v[0], v[1], v[2], is_causal = {})", is_causal),
        {query, partner(key_shape), partner(value_shape)},
        [=](const Tensors& v) { return scaled_dot_product_attention(v[0], v[1], v[2], {.is_causal = is_causal}); });
  }

  void look_up(Id x) {
    const int64_t axis = random_axis(x);
    const Shape own = shape(x);
    const Shape result = own.with(axis, pick(sizes_));
    if (own[axis] == 0 || result.numel() > most_elements_) return;
    if (own.size() == 2 && own.numel() > 0 && chance(30)) {
      add("cross_entropy(v[0], v[1])", {x, index_input({own[0]}, own[1])},
          [](const Tensors& v) { return cross_entropy(v[0], v[1]); });
    } else if (chance(50)) {
      add(fmt::format("gather(v[0], {}, v[1])", axis), {x, index_input(result, own[axis])},
          [=](const Tensors& v) { return gather(v[0], axis, v[1]); });
    } else {
      add(fmt::format("index_select(v[0], {}, v[1])", axis), {x, index_input({result[axis]}, own[axis])},
          [=](const Tensors& v) { return index_select(v[0], axis, v[1]); });
    }
  }

  void scatter(Id source) {
    const int64_t axis = random_axis(source);
    const Shape own = shape(source);
    const Shape result = own.with(axis, pick(sizes_));
    if (result[axis] == 0 || result.numel() > most_elements_) return;
    if (chance(50)) {
      add(fmt::format("scatter_add(v[0], {}, v[1], v[2])", axis),
          {partner(result), index_input(own, result[axis]), source},
          [=](const Tensors& v) { return scatter_add(v[0], axis, v[1], v[2]); });
    } else {
      add(fmt::format("index_add(v[0], {}, v[1], v[2])", axis),
          {partner(result), index_input({own[axis]}, result[axis]), source},
          [=](const Tensors& v) { return index_add(v[0], axis, v[1], v[2]); });
    }
  }

  /// In-place ops on a temporary.
  void overwrite(Id x) {
    const int64_t axis = random_axis(x);
    const int64_t start = between(0, shape(x)[axis]);
    const int64_t end = between(start, shape(x)[axis]);
    if (chance(50)) {
      add("clone(v[0]).mul_(v[1]).add_(v[0])", {x, partner(shape(x))},
          [](const Tensors& v) -> Tensor { return clone(v[0]).mul_(v[1]).add_(v[0]); });
    } else {
      add(fmt::format("clone(v[0]).assign_slice_({}, {}, {}, v[1])", axis, start, end),
          {x, partner(shape(x).with(axis, end - start))},
          [=](const Tensors& v) -> Tensor { return clone(v[0]).assign_slice_(axis, start, end, v[1]); });
    }
  }

  std::mt19937_64 engine_;
  RandomProgram program_;
  std::array<int64_t, 4> sizes_{};
  int64_t most_elements_ = 0;
  /// Per value: what the oracle made of it, and how many ops read it.
  Tensors tensors_;
  std::vector<int> uses_;
  std::vector<Id> reals_;
};

}  // namespace

RandomProgram generate_program(std::uint64_t seed) {
  const runtime::OracleScope oracle;
  manual_seed(seed);
  return Generator(seed).run();
}

}  // namespace warmfuse::test
