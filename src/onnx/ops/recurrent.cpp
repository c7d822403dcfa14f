// RNN, GRU and LSTM, each as a scan. They have options that the layers of nn lack: peepholes, clipping, a choice of
// activations, and a GRU that resets before its product.

#include <array>

#include "onnx/operator.h"
#include "warmfuse/scan.h"

namespace warmfuse::onnx {
namespace {

/// One direction of a node.
class Direction {
 public:
  Direction(const Call& c, std::int64_t number, std::int64_t count)
      : call_(c), number_(number), count_(count), recurrent_(c[2][number]) {
    const Tensors biases = c.has(3) ? c[3][number].chunk(2) : Tensors(2);
    if (biases.size() != 2) fail("its bias is {}, which is too short", c[3].shape());
    input_bias_ = biases[0];
    recurrent_bias_ = biases[1];
  }

  /// What the input gives the gates, for all steps at once.
  Tensor from_input(const Tensor& x) const { return linear(x, call_[1][number_], input_bias_); }

  Tensors next_state(const Tensor& given, const Tensors& state) const {
    if (call_.node.type == "LSTM") return next_of_lstm(given, state[0], state[1]);
    if (call_.node.type == "GRU") return {next_of_gru(given, state[0])};
    return {activated(given + linear(state[0], recurrent_, recurrent_bias_), 0, "Tanh")};
  }

 private:
  Tensor activated(const Tensor& x, std::size_t place, std::string_view usual) const {
    const Attribute* const listed = call_.node.attribute("activations");
    const std::size_t each = call_.node.type == "LSTM" ? 3 : call_.node.type == "GRU" ? 2 : 1;
    if (listed != nullptr && listed->texts.size() < each * count_) fail("it has too few activations");
    const std::string_view name = listed == nullptr ? usual : listed->texts[(number_ * each) + place];
    // An LSTM's cell is not clipped on its way out.
    const double limit = place < 2 ? call_.real("clip", 0) : 0;
    const Tensor clipped = limit > 0 ? clamp(x, -limit, limit) : x;
    return name == "Sigmoid" ? sigmoid(clipped) : name == "Tanh" ? tanh(clipped) : relu(clipped);
  }

  static Tensor gate(const Tensor& all, std::int64_t first, std::int64_t size, std::int64_t count = 1) {
    return all.defined() ? narrow(all, -1, first * size, count * size) : all;
  }

  /// The gates are input, output, forget and cell.
  Tensors next_of_lstm(const Tensor& given, const Tensor& hidden, const Tensor& cell) const {
    const std::int64_t size = hidden.size(1);
    const Tensor gates = given + linear(hidden, recurrent_, recurrent_bias_);
    const auto opening = [&](std::int64_t which, const Tensor& seen) {
      const Tensor own = gate(gates, which, size);
      return activated(call_.has(7) ? own + (gate(call_[7][number_], which, size) * seen) : own, 0, "Sigmoid");
    };
    const Tensor admit = opening(0, cell);
    const Tensor kept = (call_.flag("input_forget") ? 1 - admit : opening(2, cell)) * cell;
    const Tensor next = kept + (admit * activated(gate(gates, 3, size), 1, "Tanh"));
    const Tensor show = opening(1, next);
    return {show * activated(next, 2, "Tanh"), next};
  }

  /// The gates are update, reset and new.
  Tensor next_of_gru(const Tensor& given, const Tensor& hidden) const {
    const std::int64_t size = hidden.size(1);
    const auto product = [&](const Tensor& x, std::int64_t first, std::int64_t count) {
      return linear(x, narrow(recurrent_, 0, first * size, count * size), gate(recurrent_bias_, first, size, count));
    };
    const bool resets_after = call_.flag("linear_before_reset");
    const Tensor past = product(hidden, 0, resets_after ? 3 : 2);
    const Tensor keep = activated(gate(given, 0, size) + gate(past, 0, size), 0, "Sigmoid");
    const Tensor reset = activated(gate(given, 1, size) + gate(past, 1, size), 0, "Sigmoid");
    const Tensor carried = resets_after ? reset * gate(past, 2, size) : product(reset * hidden, 2, 1);
    const Tensor fresh = activated(gate(given, 2, size) + carried, 1, "Tanh");
    return ((hidden - fresh) * keep) + fresh;
  }

  const Call& call_;
  std::int64_t number_;
  std::int64_t count_;
  Tensor recurrent_;
  Tensor input_bias_;
  Tensor recurrent_bias_;
};

Outputs run_recurrent(const Call& c) {
  for (const std::size_t input : {0, 1, 2}) require_rank("an input", c.value(input).shape(), 3, 3);
  const auto time_first = [&](const Tensor& t) { return c.flag("layout") ? t.transpose(0, 1) : t; };
  const Tensor x = time_first(c[0]);
  const std::int64_t directions = c.text("direction") == "bidirectional" ? 2 : 1;
  const Tensor is_step = c.has(4) ? (arange(x.size(0)).unsqueeze(1) < c[4]).unsqueeze(2) : Tensor();
  std::vector<Tensors> lasts(c.node.type == "LSTM" ? 2 : 1);
  Tensors outputs;
  for (std::int64_t number = 0; number < directions; ++number) {
    const Direction direction(c, number, directions);
    Tensors first;
    for (std::size_t input = 5; input < 5 + lasts.size(); ++input)
      first.push_back(c.has(input) ? time_first(c[input])[number] : zeros({x.size(1), c[2].size(2)}, x.dtype()));
    const auto step = [&](const Tensors& state, const std::pair<Tensor, Tensor>& given) {
      const Tensors next = direction.next_state(given.first, state);
      Tensors kept;
      for (std::size_t i = 0; i < next.size(); ++i) {
        const Tensor fresh = next[i].to(state[i].dtype());  // Under autocast it may have another.
        kept.push_back(given.second.defined() ? where(given.second, fresh, state[i]) : fresh);
      }
      return std::pair(kept, kept[0]);
    };
    const auto [last, output] = scan(step, first, std::pair(direction.from_input(x), is_step),
                                     {.reverse = number == 1 || c.text("direction") == "reverse"});
    outputs.push_back(is_step.defined() ? where(is_step, output, 0) : output);
    for (std::size_t i = 0; i < last.size(); ++i) lasts[i].push_back(last[i]);
  }
  Values results{c.flag("layout") ? stack(outputs, 2).transpose(0, 1) : stack(outputs, 1)};
  for (const Tensors& parts : lasts) results.emplace_back(time_first(stack(parts)));
  return results;
}

// The three activations take no alpha or beta.
#define RECURRENT_ATTRIBUTES                                                                                     \
  "activations=Sigmoid|Tanh|Relu activation_alpha activation_beta clip direction=forward|reverse|bidirectional " \
  "hidden_size layout"
constexpr unsigned lengths_and_states = 0b1110000;
constexpr auto recurrent_table = std::to_array<Operator>({
    {"RNN", run_recurrent, RECURRENT_ATTRIBUTES, lengths_and_states},
    {"GRU", run_recurrent, RECURRENT_ATTRIBUTES " linear_before_reset", lengths_and_states},
    {"LSTM", run_recurrent, RECURRENT_ATTRIBUTES " input_forget", lengths_and_states},
});
#undef RECURRENT_ATTRIBUTES

}  // namespace

std::span<const Operator> recurrent_operators() { return recurrent_table; }

}  // namespace warmfuse::onnx
