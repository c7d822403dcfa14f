#include "warmfuse/nn/recurrent.h"

#include "runtime/nn/first_values.h"
#include "runtime/nn/packing.h"
#include "runtime/nn/recurrence.h"
#include "runtime/ops/common.h"

namespace warmfuse::nn {

using definitions::CellKind;
using definitions::CellWeights;
using utils::rnn::PackedSequence;

namespace {

// Far above any model, and low enough that a list of them is quick to make.
constexpr std::int64_t most_recurrent_layers = 65'536;

std::int64_t gates_of(CellKind kind) { return kind == CellKind::LSTM ? 4 : kind == CellKind::GRU ? 3 : 1; }

CellKind kind_of(Nonlinearity nonlinearity) {
  return nonlinearity == Nonlinearity::Tanh ? CellKind::Tanh : CellKind::ReLU;
}

void create_cell(CellWeights& cell, CellKind kind, std::int64_t input_size, std::int64_t hidden_size,
                 std::int64_t proj_size, bool has_bias, FunctionRef<Tensor(const Shape&)> make) {
  if (input_size < 0 || hidden_size < 1)
    fail("{}: cannot have input_size {} and hidden_size {}", cell_name(kind), input_size, hidden_size);
  if (proj_size < 0 || proj_size >= hidden_size || (proj_size > 0 && kind != CellKind::LSTM))
    fail("{}: proj_size {} must be 0, or for an LSTM less than hidden_size {}", cell_name(kind), proj_size,
         hidden_size);
  ops::check_shape(cell_name(kind), {gates_of(kind), hidden_size});
  const std::int64_t rows = gates_of(kind) * hidden_size;
  cell.weight_ih = make({rows, input_size});
  cell.weight_hh = make({rows, proj_size > 0 ? proj_size : hidden_size});
  if (has_bias) cell.bias_ih = make({rows});
  if (has_bias) cell.bias_hh = make({rows});
  if (proj_size > 0) cell.weight_hr = make({proj_size, hidden_size});
}

void reset_cell(const CellWeights& cell, CellKind kind) {
  draw_for_fan(cell.weight_hh.size(0) / gates_of(kind),
               {cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh, cell.weight_hr});
}

template <class Output>
std::pair<Output, Tensor> with_hidden(const std::pair<Output, Tensors>& result) {
  return {result.first, result.second[0]};
}

template <class Output>
std::pair<Output, LSTMState> with_both(const std::pair<Output, Tensors>& result) {
  return {result.first, {result.second[0], result.second[1]}};
}

}  // namespace

namespace definitions {

void RecurrentCell::create(CellKind kind, std::int64_t input_size, std::int64_t hidden_size, bool has_bias) {
  kind_ = kind;
  create_cell(*this, kind, input_size, hidden_size, 0, has_bias,
              [&](const Shape& shape) { return new_parameter(cell_name(kind), shape); });
}

void RecurrentCell::reset_parameters() const { reset_cell(*this, kind_); }

Tensors RecurrentCell::step(const Tensor& x, const Tensors& state) const { return step_cell(kind_, *this, x, state); }

void Recurrent::create(CellKind kind, std::int64_t input_size, std::int64_t hidden_size, std::int64_t proj_size,
                       const RecurrentOptions& options) {
  ops::check_probability(cell_name(kind), options.dropout);
  kind_ = kind;
  proj_size_ = proj_size;
  options_ = options;
  slots();
  const std::int64_t directions = options.bidirectional ? 2 : 1;
  for (std::int64_t i = 0; i < std::ssize(all_weights); ++i) {
    const std::int64_t features = i < directions ? input_size : directions * all_weights[0].weight_hh.size(1);
    create_cell(all_weights[i], kind, features, hidden_size, proj_size, options.bias,
                [&](const Shape& shape) { return new_parameter(cell_name(kind), shape); });
  }
}

// It also gives `all_weights` the size that the options call for.
std::vector<std::pair<std::string, Tensor*>> Recurrent::slots() {
  if (options_.num_layers < 1 || options_.num_layers > most_recurrent_layers)
    fail("{}: num_layers {} is not from 1 to {}", cell_name(kind_), options_.num_layers, most_recurrent_layers);
  const std::size_t directions = options_.bidirectional ? 2 : 1;
  all_weights.resize(options_.num_layers * directions);
  std::vector<std::pair<std::string, Tensor*>> named;
  for (std::size_t i = 0; i < all_weights.size(); ++i) {
    const std::string suffix = fmt::format("_l{}{}", i / directions, i % directions == 1 ? "_reverse" : "");
    CellWeights& cell = all_weights[i];
    named.emplace_back("weight_ih" + suffix, &cell.weight_ih);
    named.emplace_back("weight_hh" + suffix, &cell.weight_hh);
    if (options_.bias) named.emplace_back("bias_ih" + suffix, &cell.bias_ih);
    if (options_.bias) named.emplace_back("bias_hh" + suffix, &cell.bias_hh);
    if (proj_size_ > 0) named.emplace_back("weight_hr" + suffix, &cell.weight_hr);
  }
  return named;
}

void Recurrent::reset_parameters() const {
  for (const CellWeights& cell : all_weights) reset_cell(cell, kind_);
}

std::pair<Tensor, Tensors> Recurrent::run(const Tensor& x, const Tensors& state) const {
  return run_layers({.kind = kind_,
                     .cells = all_weights,
                     .bidirectional = options_.bidirectional,
                     .batch_first = options_.batch_first,
                     .dropout = module_is_training() ? options_.dropout : 0},
                    x, state);
}

std::pair<PackedSequence, Tensors> Recurrent::run(const PackedSequence& x, const Tensors& state) const {
  const std::string_view op = cell_name(kind_);
  const Packing packing(op, x);
  if (x.data.dim() != 2) fail("{}: packed data is {}, and must be [steps, input_size]", op, x.data.shape());
  const Recurrence layers = {.kind = kind_,
                             .cells = all_weights,
                             .bidirectional = options_.bidirectional,
                             .dropout = module_is_training() ? options_.dropout : 0};
  return runtime::record([&] {
    Tensors first;
    for (const Tensor& each : state) {
      if (each.defined() && (each.dim() != 3 || each.size(1) != packing.batch()))
        fail("{}: a state of {} does not fit {} sequences", op, each.shape(), packing.batch());
      first.push_back(each.defined() ? reordered(each, 1, x.sorted_indices) : each);
    }
    const auto [outputs, sorted] = run_layers(layers, packing.unpack(x.data, 0), first, packing.mask(x.data.device()));
    Tensors last;
    for (const Tensor& each : sorted) last.push_back(reordered(each, 1, x.unsorted_indices));
    return std::pair(PackedSequence{packing.pack(outputs), x.batch_sizes, x.sorted_indices, x.unsorted_indices}, last);
  });
}

}  // namespace definitions

RNNCell::RNNCell(std::int64_t input_size, std::int64_t hidden_size, bool has_bias, Nonlinearity nonlinearity) {
  build(kind_of(nonlinearity), input_size, hidden_size, has_bias);
}

Tensor RNNCell::forward(const Tensor& x, const Tensor& hidden) const { return step(x, {hidden})[0]; }

GRUCell::GRUCell(std::int64_t input_size, std::int64_t hidden_size, bool has_bias) {
  build(CellKind::GRU, input_size, hidden_size, has_bias);
}

Tensor GRUCell::forward(const Tensor& x, const Tensor& hidden) const { return step(x, {hidden})[0]; }

LSTMCell::LSTMCell(std::int64_t input_size, std::int64_t hidden_size, bool has_bias) {
  build(CellKind::LSTM, input_size, hidden_size, has_bias);
}

LSTMState LSTMCell::forward(const Tensor& x, const LSTMState& state) const {
  const Tensors next = step(x, {state.first, state.second});
  return {next[0], next[1]};
}

RNN::RNN(std::int64_t input_size, std::int64_t hidden_size, const RecurrentOptions& options,
         Nonlinearity nonlinearity) {
  build(kind_of(nonlinearity), input_size, hidden_size, 0, options);
}

std::pair<Tensor, Tensor> RNN::forward(const Tensor& x, const Tensor& hidden) const {
  return with_hidden(run(x, {hidden}));
}

std::pair<PackedSequence, Tensor> RNN::forward(const PackedSequence& x, const Tensor& hidden) const {
  return with_hidden(run(x, {hidden}));
}

GRU::GRU(std::int64_t input_size, std::int64_t hidden_size, const RecurrentOptions& options) {
  build(CellKind::GRU, input_size, hidden_size, 0, options);
}

std::pair<Tensor, Tensor> GRU::forward(const Tensor& x, const Tensor& hidden) const {
  return with_hidden(run(x, {hidden}));
}

std::pair<PackedSequence, Tensor> GRU::forward(const PackedSequence& x, const Tensor& hidden) const {
  return with_hidden(run(x, {hidden}));
}

LSTM::LSTM(std::int64_t input_size, std::int64_t hidden_size, const RecurrentOptions& options, std::int64_t proj_size) {
  build(CellKind::LSTM, input_size, hidden_size, proj_size, options);
}

std::pair<Tensor, LSTMState> LSTM::forward(const Tensor& x, const LSTMState& state) const {
  return with_both(run(x, {state.first, state.second}));
}

std::pair<PackedSequence, LSTMState> LSTM::forward(const PackedSequence& x, const LSTMState& state) const {
  return with_both(run(x, {state.first, state.second}));
}

}  // namespace warmfuse::nn
