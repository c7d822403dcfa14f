// A Tree-LSTM learns to evaluate Boolean formulas. Each formula is a tree of another shape, and the model is
// plain recursion over it.

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

#include <cstdint>
#include <random>
#include <vector>

namespace wf = warmfuse;

namespace {

enum Symbol : std::uint8_t { False, True, And, Or, Xor, SymbolCount };

struct Formula {
  Symbol symbol;
  bool value;
  std::vector<Formula> operands;
};

Formula random_formula(std::mt19937& random, int leaves) {
  if (leaves == 1) {
    const bool value = random() % 2 == 1;
    return {.symbol = value ? True : False, .value = value, .operands = {}};
  }
  const int on_left = 1 + static_cast<int>(random() % static_cast<unsigned>(leaves - 1));
  const Formula left = random_formula(random, on_left);
  const Formula right = random_formula(random, leaves - on_left);
  const auto symbol = static_cast<Symbol>(And + random() % 3);
  const bool value = symbol == And  ? left.value && right.value
                     : symbol == Or ? left.value || right.value
                                    : left.value != right.value;
  return {.symbol = symbol, .value = value, .operands = {left, right}};
}

struct TreeLstm : wf::nn::ModuleOf<TreeLstm> {
  static constexpr std::int64_t width = 32;
  struct State {
    wf::Tensor hidden;
    wf::Tensor cell;
  };

  TreeLstm() {
    register_module("symbols", symbols);
    register_module("children", children);
    register_module("head", head);
  }

  State encode(const Formula& formula) const {
    // The symbol is data, so all formulas of one shape share a program.
    const wf::Tensor embedded = symbols(wf::tensor<std::int64_t>({formula.symbol}));
    if (formula.operands.empty()) {
      const wf::Tensor cell = embedded.slice(1, 0, width);
      return {.hidden = wf::tanh(cell), .cell = cell};
    }
    const State left = encode(formula.operands[0]);
    const State right = encode(formula.operands[1]);
    const wf::Tensors gates = (embedded + children(wf::cat({left.hidden, right.hidden}, 1))).chunk(5, 1);
    const wf::Tensor cell = wf::sigmoid(gates[0]) * wf::tanh(gates[1]) + wf::sigmoid(gates[2]) * left.cell +
                            wf::sigmoid(gates[3]) * right.cell;
    return {.hidden = wf::sigmoid(gates[4]) * wf::tanh(cell), .cell = cell};
  }

  /// The logits of false and true.
  wf::Tensor forward(const Formula& formula) const { return head(encode(formula).hidden); }

  wf::nn::Embedding symbols{SymbolCount, 5 * width};
  wf::nn::Linear children{2 * width, 5 * width};
  wf::nn::Linear head{width, 2};
};

void train() {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): runs are meant to repeat.
  const TreeLstm model;
  wf::optim::Adam optimizer(model.parameters());
  const auto step = wf::jit("train_step", [&](const Formula& formula) {
    optimizer.zero_grad();
    wf::cross_entropy(model(formula), wf::tensor<std::int64_t>({formula.value ? 1 : 0})).backward();
    wf::optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
  });
  constexpr int steps = 6000;
  for (int i = 0; i < steps; ++i) {
    optimizer.set_lr(5e-3 * (steps - i) / steps);
    step(random_formula(random, 2 + i % 4));
  }
  fmt::print("{} formulas of up to 5 leaves needed {} cores\n", step.stats().calls, step.stats().misses);

  const auto guard = wf::no_grad();
  const auto predict = wf::jit("predict", [&](const Formula& formula) { return wf::argmax(model(formula)); });
  constexpr int trials = 500;
  int right = 0;
  for (int i = 0; i < trials; ++i) {
    const Formula formula = random_formula(random, 7);  // Larger than any that it has seen.
    right += predict(formula).item<bool>() == formula.value ? 1 : 0;
  }
  fmt::print("accuracy {:.3f}\n", static_cast<double>(right) / trials);
}

}  // namespace

int main() {
  wf::manual_seed(0);
  train();
  return 0;
}
