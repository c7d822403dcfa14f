#include "runtime/nn/recurrence.h"

#include <vector>

#include "runtime/ops/common.h"
#include "warmfuse/ops.h"
#include "warmfuse/scan.h"

namespace warmfuse::nn {

using namespace ops;
using definitions::CellKind;
using definitions::CellWeights;

namespace {

/// The next state, from what the input and the hidden state give the gates.
Tensors gated_state(CellKind kind, const Tensor& from_x, const Tensor& from_hidden, const Tensors& state) {
  switch (kind) {
    case CellKind::Tanh: return {tanh(from_x + from_hidden)};
    case CellKind::ReLU: return {relu(from_x + from_hidden)};
    case CellKind::GRU: {
      const Tensors given = from_x.chunk(3, -1);
      const Tensors past = from_hidden.chunk(3, -1);
      const Tensor reset = sigmoid(given[0] + past[0]);
      const Tensor keep = sigmoid(given[1] + past[1]);
      const Tensor fresh = tanh(given[2] + reset * past[2]);
      return {(state[0] - fresh) * keep + fresh};
    }
    case CellKind::LSTM: {
      const Tensors gates = (from_x + from_hidden).chunk(4, -1);
      const Tensor kept = sigmoid(gates[1]) * state[1];
      const Tensor admit = sigmoid(gates[0]);
      const Tensor cell = kept + admit * tanh(gates[2]);
      const Tensor show = sigmoid(gates[3]);
      return {show * tanh(cell), cell};
    }
  }
  internal_error("unknown cell");
}

/// Under autocast too it keeps the dtypes of `state`, as a scan's carry must.
Tensors next_state(CellKind kind, const CellWeights& cell, const Tensor& from_x, const Tensors& state) {
  const Tensors gated = gated_state(kind, from_x, linear(state[0], cell.weight_hh, cell.bias_hh), state);
  Tensors next;
  for (std::size_t i = 0; i < state.size(); ++i) {
    const bool projects = i == 0 && cell.weight_hr.defined();
    next.push_back((projects ? linear(gated[i], cell.weight_hr) : gated[i]).to(state[i].dtype()));
  }
  return next;
}

/// `given`, checked and completed. Each tensor has the sizes `leading` before its own.
Tensors first_state(CellKind kind, const CellWeights& cell, const Tensor& x, const Shape& leading,
                    const Tensors& given) {
  const std::string_view op = cell_name(kind);
  if (x.shape().back() != cell.weight_ih.size(1))
    fail("{}: the input is {}, and must have {} features", op, x.shape(), cell.weight_ih.size(1));
  const std::size_t count = kind == CellKind::LSTM ? 2 : 1;
  if (!given.empty() && given.size() != count) fail("{}: the state has {} tensors, not {}", op, given.size(), count);
  const DeviceScope beside(x.device());
  Tensors state;
  for (std::size_t i = 0; i < count; ++i) {
    const Shape shape = leading.inserted(leading.size(), i == 0 ? cell.weight_hh.size(1) : cell.weight_hh.size(0) / 4);
    state.push_back(given.empty() || !given[i].defined() ? zeros(shape, cell.weight_hh.dtype()) : given[i]);
    if (state[i].shape() != shape)
      fail("{}: the {} state is {}, and must be {}", op, i == 0 ? "hidden" : "cell", state[i].shape(), shape);
  }
  return state;
}

/// The last state, and the outputs. `x` is [T, ...], and its share of the gates is one matmul before the scan.
std::pair<Tensors, Tensor> run_cell(CellKind kind, const CellWeights& cell, const Tensor& x, const Tensors& first,
                                    const Tensor& mask, bool reverse) {
  const auto step = [&](const Tensors& state, const std::pair<Tensor, Tensor>& given) {
    const auto& [from_x, is_step] = given;
    const Tensors next = next_state(kind, cell, from_x, state);
    Tensors kept;
    for (std::size_t i = 0; i < next.size(); ++i)
      kept.push_back(is_step.defined() ? where(is_step.unsqueeze(1), next[i], state[i]) : next[i]);
    return std::pair(kept, kept[0]);
  };
  return scan(step, first, std::pair(linear(x, cell.weight_ih, cell.bias_ih), mask), {.reverse = reverse});
}

}  // namespace

std::string_view cell_name(CellKind kind) {
  return kind == CellKind::LSTM ? "LSTM" : kind == CellKind::GRU ? "GRU" : "RNN";
}

Tensors step_cell(CellKind kind, const CellWeights& cell, const Tensor& x, const Tensors& state) {
  const Shape shape = shape_of(cell_name(kind), x);
  if (shape.empty() || shape.size() > 2)
    fail("{}: a cell's input is {}, and must be [N, input_size] or [input_size]", cell_name(kind), shape);
  return record([&] {
    const Tensors first = first_state(kind, cell, x, shape.erased(shape.size() - 1), state);
    return next_state(kind, cell, linear(x, cell.weight_ih, cell.bias_ih), first);
  });
}

std::pair<Tensor, Tensors> run_layers(const Recurrence& layers, const Tensor& x, const Tensors& state,
                                      const Tensor& mask) {
  const std::string_view op = cell_name(layers.kind);
  const Shape shape = shape_of(op, x);
  const int time = shape.size() == 3 && layers.batch_first ? 1 : 0;
  if (shape.size() < 2 || shape.size() > 3 || shape[time] == 0)
    fail("{}: the input is {}, and must have 2 or 3 dimensions and at least one step", op, shape);
  const std::int64_t count = std::ssize(layers.cells);
  const std::int64_t directions = layers.bidirectional ? 2 : 1;
  return record([&] {
    const Shape leading = shape.size() == 3 ? Shape{count, shape[1 - time]} : Shape{count};
    const Tensors firsts = first_state(layers.kind, layers.cells[0], x, leading, state);
    std::vector<Tensors> lasts(firsts.size());
    Tensor flow = x.transpose(0, time);
    for (std::int64_t layer = 0; layer < count; layer += directions) {
      const Tensor input = dropout(flow, layers.dropout, layer > 0);
      Tensors outputs;
      for (std::int64_t index = layer; index < layer + directions; ++index) {
        Tensors first;
        for (const Tensor& all : firsts) first.push_back(all[index]);
        const auto [last, output] = run_cell(layers.kind, layers.cells[index], input, first, mask, index > layer);
        for (std::size_t i = 0; i < last.size(); ++i) lasts[i].push_back(last[i]);
        outputs.push_back(output);
      }
      flow = directions == 1 ? outputs[0] : cat(outputs, -1);
    }
    Tensors stacked;
    for (const Tensors& parts : lasts) stacked.push_back(stack(parts));
    return std::pair(time == 0 ? flow : flow.transpose(0, 1), stacked);
  });
}

}  // namespace warmfuse::nn
