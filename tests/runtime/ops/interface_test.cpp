// The small things that a user of PyTorch tries first.

#include <sstream>

#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse {
namespace {

TEST(Interface, ShapesAndDtypesPrint) {
  const Tensor x = zeros({2, 3}, DType::BFloat16);
  std::ostringstream text;
  text << x.dtype() << x.shape();
  EXPECT_EQ(text.str(), "bf16[2, 3]");
}

TEST(Interface, ANegativeIndexCountsFromTheEndOfAShape) {
  const Shape shape{2, 3, 5};
  EXPECT_EQ(shape[-1], 5);
  EXPECT_EQ(shape[-3], 2);
  EXPECT_EQ(shape.with(-1, 7), (Shape{2, 3, 7}));
  EXPECT_EQ(shape.inserted(-1, 7), (Shape{2, 3, 7, 5}));
  EXPECT_EQ(shape.erased(-2), (Shape{2, 5}));
}

TEST(Interface, TheMethodSqueezesAsTheFunctionDoes) {
  const Tensor x = zeros({1, 3, 1, 1});
  EXPECT_EQ(x.squeeze().shape(), (Shape{3}));
  EXPECT_EQ(x.squeeze(0).shape(), (Shape{3, 1, 1}));
  EXPECT_EQ(x.squeeze({0, -1}).shape(), (Shape{3, 1}));
}

TEST(Interface, ReadingNeedsRoomOfTheRightSize) {
  const Tensor x = tensor({1, 2, 3});
  std::vector<std::byte> bytes(4);
  test::expect_error([&] { x.read(DType::Int32, bytes); }, "read: i32[3] does not take the 4 bytes");
  test::expect_error([&] { x.read(DType::UInt8, bytes); }, "read: u8[3] does not take the 4 bytes");
  x.read(DType::UInt8, std::span(bytes).first(3));
  EXPECT_EQ(bytes, (std::vector{std::byte{1}, std::byte{2}, std::byte{3}, std::byte{0}}));
}

TEST(Interface, GradTakesOneOutputAndSeveralInputs) {
  const Tensors leaves{full({}, 2.0).requires_grad_(), full({}, 3.0).requires_grad_()};
  const Tensors expected{full({}, 3.0), full({}, 2.0)};
  const auto product = [&] { return leaves[0] * leaves[1]; };
  test::expect_close(grad(product(), leaves), expected);
  test::expect_close(grad(product(), {leaves[0], leaves[1]}), expected);
  test::expect_close(grad({product()}, leaves), expected);
}

/// Its option's name is gone once the constructor returns.
class Shrinker : public optim::Optimizer {
 public:
  explicit Shrinker(const Tensors& parameters) : Optimizer("Shrinker") {
    add_group(parameters, 1, {{.name = std::string("share") + "_of_the_parameter", .value = 0.5}}, {});
  }

 protected:
  void update(const optim::ParameterState& state, const Tensor& /*grad*/, const Tensor& /*lr*/,
              std::span<const double> hyperparameters) const override {
    state.parameter.mul_(hyperparameters[0]);
  }
};

TEST(Interface, AnOptimizerKeepsTheNamesOfItsHyperparameters) {
  const Tensor weight = full({}, 8.0).requires_grad_();
  Shrinker optimizer({weight});
  optimizer.set_hyperparameter("share_of_the_parameter", 0.25);
  weight.backward();
  optimizer.step();
  test::expect_values(weight, {2});
  const auto change =
      jit([&] { optimizer.set_hyperparameter("share_of_the_parameter", 1); }, {.capture = Capture::Once});
  test::expect_error(change, "it changes share_of_the_parameter");
}

}  // namespace
}  // namespace warmfuse
