// The layers for sequences: recurrent ones, and attention with several heads.

#include "warmfuse/nn/sequences.h"

#include <nanobind/stl/pair.h>

#include "layer_binding.h"
#include "lengths.h"
#include "runtime/nn/recurrence.h"
#include "warmfuse/nn/transformer.h"

namespace warmfuse::python {

using nn::definitions::CellKind;

template <>
struct Spelling<CellKind> {
  static constexpr std::string_view option = "mode";
  static constexpr std::array names = {std::pair("RNN_TANH", CellKind::Tanh), std::pair("RNN_RELU", CellKind::ReLU),
                                       std::pair("GRU", CellKind::GRU), std::pair("LSTM", CellKind::LSTM)};
};

template <>
struct Spelling<nn::utils::rnn::PaddingSide> {
  static constexpr std::string_view option = "padding_side";
  static constexpr std::array names = {std::pair("right", nn::utils::rnn::PaddingSide::Right),
                                       std::pair("left", nn::utils::rnn::PaddingSide::Left)};
};

namespace {

namespace rnn = nn::utils::rnn;

using PackedParts = std::tuple<Tensor, Tensor, MaybeTensor, MaybeTensor>;

PackedParts parts_of(const rnn::PackedSequence& x) {
  return {x.data, x.batch_sizes, or_none(x.sorted_indices), or_none(x.unsorted_indices)};
}

rnn::PackedSequence packed_from(const PackedParts& parts) {
  const auto& [data, batch_sizes, sorted, unsorted] = parts;
  return {data, batch_sizes, or_undefined(sorted), or_undefined(unsorted)};
}

// These give the definitions the flat signatures that `LayerBinding` takes.

struct FlatCell : nn::definitions::RecurrentCell {
  Tensors forward(const Tensor& x, const Tensors& state) const { return step(x, state); }
};

struct FlatRecurrent : nn::definitions::Recurrent {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it calls that one.
  void create(CellKind kind, std::int64_t input_size, std::int64_t hidden_size, std::int64_t num_layers, bool bias,
              bool batch_first, double dropout, bool bidirectional, std::int64_t proj_size) {
    Recurrent::create(kind, input_size, hidden_size, proj_size,
                      {num_layers, bias, batch_first, dropout, bidirectional});
  }
  /// With `batch_sizes`, `x` and the outputs are the data of packed sequences.
  std::pair<Tensor, Tensors> forward(const Tensors& state, const Tensor& x, const MaybeTensor& batch_sizes,
                                     const MaybeTensor& sorted, const MaybeTensor& unsorted) const {
    if (!batch_sizes) return run(x, state);
    const auto [outputs, last] = run(packed_from({x, *batch_sizes, sorted, unsorted}), state);
    return {outputs.data, last};
  }
};

struct FlatAttention : nn::definitions::MultiheadAttention {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it calls that one.
  void create(std::int64_t embed_dim, std::int64_t num_heads, double dropout, bool bias, bool add_bias_kv,
              bool add_zero_attn, std::int64_t kdim, std::int64_t vdim, bool batch_first) {
    MultiheadAttention::create(embed_dim, num_heads,
                               {dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first});
  }
  std::pair<Tensor, MaybeTensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                         const MaybeTensor& attn_mask, const MaybeTensor& key_padding_mask,
                                         bool is_causal, bool need_weights, bool average) const {
    using enum nn::AttentionWeights;
    const auto [heads, weights] =
        attend(query, key, value, {or_undefined(attn_mask), or_undefined(key_padding_mask), is_causal},
               !need_weights ? None
               : average     ? Averaged
                             : EachHead);
    return {heads, or_none(weights)};
  }
};

/// For the torch.compile back end. `weights` are as ATen lists them: for each cell its two matrices, any biases, and
/// any projection.
std::pair<Tensor, Tensors> recur(std::string_view mode, const Tensor& x, const Tensors& state, const Tensors& weights,
                                 bool has_biases, std::size_t depth, double dropout, bool bidirectional,
                                 bool batch_first) {
  const std::size_t count = depth * (bidirectional ? 2 : 1);
  const std::size_t each = count == 0 ? 0 : weights.size() / count;
  if (each * count != weights.size() || each / 2 != (has_biases ? 2 : 1))
    fail("recur: {} weights do not fit {} cells", weights.size(), count);
  std::vector<nn::definitions::CellWeights> cells;
  for (std::size_t first = 0; first < weights.size(); first += each) {
    const auto weight = [&](std::size_t place, bool exists) { return exists ? weights[first + place] : Tensor(); };
    cells.push_back({weight(0, true), weight(1, true), weight(2, has_biases), weight(3, has_biases),
                     weight(each - 1, each % 2 == 1)});
  }
  return nn::run_layers({named<CellKind>("recur", mode), cells, bidirectional, batch_first, dropout}, x, state);
}

void bind_packing(nb::module_& layers) {
  layers.def(
      "pack_padded_sequence",
      [](const Tensor& input, const Lengths& lengths, bool batch_first, bool enforce_sorted) {
        return parts_of(rnn::pack_padded_sequence(input, lengths_tensor(lengths), batch_first, enforce_sorted));
      },
      waits);
  layers.def(
      "pad_packed_sequence",
      [](const PackedParts& parts, bool batch_first, double padding_value, std::optional<std::int64_t> total_length) {
        return rnn::pad_packed_sequence(packed_from(parts), batch_first, padding_value, total_length);
      },
      waits);
  layers.def(
      "pack_sequence",
      [](const Tensors& sequences, bool enforce_sorted) {
        return parts_of(rnn::pack_sequence(sequences, enforce_sorted));
      },
      waits);
  layers.def(
      "pad_sequence",
      [](const Tensors& sequences, bool batch_first, double padding_value, std::string_view side) {
        return rnn::pad_sequence(sequences, batch_first, padding_value, named<rnn::PaddingSide>("pad_sequence", side));
      },
      records);
}

}  // namespace

void bind_sequences(nb::module_& layers) {
  LayerBinding<FlatCell>::bind(layers, "RecurrentCell");
  LayerBinding<FlatRecurrent>::bind(layers, "Recurrent");
  LayerBinding<FlatAttention>::bind(layers, "MultiheadAttention");
  layers.def("recur", &recur, records);
  layers.def(
      "step_cell",
      [](std::string_view mode, const Tensor& x, const Tensors& state, const Tensor& weight_ih, const Tensor& weight_hh,
         const MaybeTensor& bias_ih, const MaybeTensor& bias_hh) {
        return nn::step_cell(named<CellKind>("step_cell", mode),
                             {weight_ih, weight_hh, or_undefined(bias_ih), or_undefined(bias_hh), {}}, x, state);
      },
      records);
  layers.def("causal_mask", &nn::Transformer::generate_square_subsequent_mask, records);
  bind_packing(layers);
}

}  // namespace warmfuse::python
