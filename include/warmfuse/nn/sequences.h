#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Batches of sequences of different lengths. Lengths decide shapes, so these functions read them, as `item` does.
namespace warmfuse::nn::utils::rnn {

/// Sequences without their padding: the first step of each, then the second of each that has one, and so on.
struct PackedSequence {
  Tensor data;                   ///< The steps, along the first dimension. Longer sequences come first.
  Tensor batch_sizes;            ///< How many sequences have each step; int64, on the CPU.
  Tensor sorted_indices = {};    ///< The place in the batch of each; undefined if the batch was in this order.
  Tensor unsorted_indices = {};  ///< The inverse of that order.
};

/// Packs a batch of [T, N, ...], or with `batch_first` of [N, T, ...]. Under `enforce_sorted`, no length may be greater
/// than the one before it.
PackedSequence pack_padded_sequence(const Tensor& input, const Tensor& lengths, bool batch_first = false,
                                    bool enforce_sorted = true);
/// The padded batch again, and its lengths. It has `total_length` steps, or those of the longest sequence.
std::pair<Tensor, Tensor> pad_packed_sequence(const PackedSequence& sequence, bool batch_first = false,
                                              double padding_value = 0, std::optional<std::int64_t> total_length = {});
/// Packs sequences that are each [length, ...].
PackedSequence pack_sequence(const Tensors& sequences, bool enforce_sorted = true);

/// The end of a sequence at which it is padded.
enum class PaddingSide : std::uint8_t { Right, Left };
/// Pads such sequences to the longest, and stacks them.
Tensor pad_sequence(const Tensors& sequences, bool batch_first = false, double padding_value = 0,
                    PaddingSide padding_side = PaddingSide::Right);

}  // namespace warmfuse::nn::utils::rnn

#pragma GCC visibility pop
