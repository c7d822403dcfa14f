#include "random/generator.h"

#include <numeric>

#include "oracle.h"

namespace warmfuse::test {

using std::int64_t;

namespace {

/// An empty tensor counts by its other sizes, since a sum or a concatenation may fill it.
int64_t extent(const Shape& shape) {
  int64_t product = 1;
  for (const int64_t size : shape) product *= std::max<int64_t>(size, 1);
  return product;
}

}  // namespace

Generator::Generator(std::uint64_t seed, int64_t most_elements) : engine_(seed) {
  program_.seed = seed;
  // Few distinct sizes make shapes coincide, which is where a fuser can confuse them.
  const bool large = chance(5);
  most_elements_ = large ? most_elements : std::min<int64_t>(most_elements, 4000);
  for (int64_t& size : sizes_) {
    size = large ? pick(std::array{2, 3, 31, 64, 100, 129, 257, 600})
                 : pick(std::array{1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33, 67});
  }
  if (chance(5)) sizes_[0] = 0;
}

Shape Generator::random_shape(int64_t rank) {
  Shape shape;
  for (int64_t i = 0; i < rank; ++i) shape.push_back(random_size());
  while (!fits(extent(shape))) *std::ranges::max_element(shape) = 2;
  return shape;
}

Shape Generator::shuffled(Shape items) {
  for (int64_t i = items.size() - 1; i > 0; --i) std::swap(items[i], items[between(0, i)]);
  return items;
}

Shape Generator::random_order(int rank) {
  Shape order = Shape::filled(rank, 0);
  std::iota(order.begin(), order.end(), 0);
  return shuffled(order);
}

Shape Generator::random_axes(Id x) {
  if (chance(60)) return {random_axis(x)};
  Shape axes = random_order(rank(x));
  while (axes.size() > 1 && chance(60)) axes = axes.erased(0);
  return axes;
}

Generator::Id Generator::keep(RandomProgram::Value value, bool usable) {
  for (const Id operand : value.operands) ++uses_[operand];
  program_.values.push_back(std::move(value));
  uses_.push_back(0);
  if (usable) usable_.push_back(uses_.size() - 1);
  return uses_.size() - 1;
}

Generator::Id Generator::add_input(const Shape& wanted, bool is_parameter,
                                   const std::function<Tensor(const Shape&)>& draw) {
  using Layout = RandomProgram::Layout;
  const Layout layout =
      is_parameter || wanted.empty() || chance(60)
          ? Layout::Dense
          : pick(std::array{Layout::ColumnMajor, Layout::ColumnMajor, Layout::Offset, Layout::Stepped});
  return keep({.text = is_parameter ? "parameter" : "input",
               .result = draw(wanted),
               .is_parameter = is_parameter,
               .layout = layout},
              true);
}

Generator::Id Generator::index_input(const Shape& wanted, int64_t bound) {
  std::vector<int64_t> data(static_cast<std::size_t>(wanted.numel()));
  for (int64_t& value : data) value = between(0, bound - 1);
  const DType dtype = chance(20) ? DType::Int32 : DType::Int64;
  return keep({.text = fmt::format("indices below {}", bound), .result = tensor(data, wanted).to(dtype)}, false);
}

Generator::Id Generator::partner(const std::function<bool(const Shape&)>& matches, const Shape& fresh) {
  std::vector<Id> found;
  std::ranges::copy_if(usable_, std::back_inserter(found), [&](Id id) { return matches(shape(id)); });
  return found.size() > 1 && chance(70) ? pick(found) : input(fresh, chance(70));
}

Generator::Id Generator::partner(const Shape& wanted) {
  return partner([&](const Shape& other) { return other == wanted; }, wanted);
}

Generator::Id Generator::broadcast_partner(Id x) {
  const Shape own = shape(x);
  Shape fresh;
  for (int64_t i = chance(50) ? 0 : between(0, own.size()); i < own.size(); ++i)
    fresh.push_back(chance(25) ? 1 : own[i]);
  const auto matches = [&](const Shape& other) {
    int64_t elements = 1;
    for (int i = 1; i <= std::max(own.size(), other.size()); ++i) {
      const int64_t a = i <= own.size() ? own[own.size() - i] : 1;
      const int64_t b = i <= other.size() ? other[other.size() - i] : 1;
      if (a != b && a != 1 && b != 1) return false;
      elements *= std::max(a, b);
    }
    return fits(elements);
  };
  return partner(matches, fresh);
}

bool Generator::add(std::string text, const std::vector<Id>& operands, const Apply& apply) {
  const bool reads = text.find("item") != std::string::npos || text.find("masked_select") != std::string::npos ||
                     text.find("nonzero") != std::string::npos;
  Tensors tensors;
  for (const Id operand : operands) {
    const std::string name = fmt::format("v[{}]", tensors.size());
    for (std::size_t at = text.find(name); at != std::string::npos; at = text.find(name)) {
      text.replace(at, name.size(), fmt::format("v{}", operand));
    }
    tensors.push_back(result(operand));
  }
  Tensor computed;
  try {
    computed = apply(tensors);
  } catch (const Error&) {
    return false;
  }
  if (!fits(extent(computed.shape())) || computed.dim() > 5 || !suits(computed)) return false;
  keep({.text = std::move(text), .result = computed, .apply = apply, .operands = operands, .reads = reads}, true);
  return true;
}

void Generator::add_with_stand_in(std::string text, const std::vector<Id>& operands, const Apply& apply,
                                  const Apply& stand_in) {
  if (add(std::move(text), operands, [=](const Tensors& v) { return (OracleScope::active() ? stand_in : apply)(v); }))
    program_.values.back().has_stand_in = true;
}

RandomProgram Generator::finish() {
  for (Id id = 0; id < uses_.size(); ++id) {
    if (id == latest() || (program_.values[id].apply && chance(uses_[id] == 0 ? 90 : 12)))
      program_.outputs.push_back(id);
  }
  program_.updates = chance(40);
  // A body cannot read its values. A scan or a map draws the numbers of all turns at once, and so others than a loop.
  using Nesting = RandomProgram::Nesting;
  if (!program_.any(&RandomProgram::Value::reads) && chance(program_.exact ? 20 : 40)) {
    program_.nesting = program_.draws_numbers() ? pick(std::array{Nesting::Call, Nesting::Call, Nesting::Examples})
                                                : pick(std::array{Nesting::Call, Nesting::Scan, Nesting::Scan,
                                                                  Nesting::Map, Nesting::Map, Nesting::Examples});
  }
  return program_;
}

RandomProgram generate_program(std::uint64_t seed, int64_t most_elements) {
  const OracleScope oracle;
  const DeviceScope on_cpu(Device::cpu());
  manual_seed(seed);
  // A smooth program has several times the kernels.
  return seed % 5 == 0 ? smooth_program(seed, most_elements) : exact_program(seed, most_elements);
}

}  // namespace warmfuse::test
