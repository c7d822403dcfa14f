#include <algorithm>

#include "ir/convolution.h"
#include "ir/rewriter.h"
#include "passes/lower_convolutions.h"
#include "passes/passes.h"

namespace warmfuse::passes {
namespace {

using namespace ir;

/// Whether each pixel of the output comes from the same one of the image, and from no other.
bool is_pointwise(const ConvolutionSizes& sizes) {
  return sizes.taps() == 1 && pixels_of(sizes.image) == pixels_of(sizes.output) &&
         std::ranges::max(sizes.window.stride) == 1 && std::ranges::max(sizes.window.padding) == 0;
}

/// A convolution as a product of matrices, or with groups of stacks of them. The image's have a patch in each row.
class PatchProduct {
 public:
  explicit PatchProduct(const ConvolutionSizes& sizes)
      : sizes_(sizes),
        groups_(sizes.window.groups),
        rows_(sizes.output.numel() / sizes.output.back()),
        depth_(sizes.taps() * sizes.group_inputs()) {}

  Value of(Op op, Value a, Value b) const {
    if (op == Op::Convolution) {
      const Value patches = from_image(a);
      return to_output(wide_matmul(patches, transpose(from_weight(b))));
    }
    if (op == Op::ConvolutionImage) {
      const Value output = from_output(a);
      return to_image(wide_matmul(output, from_weight(b)));
    }
    const Value output = transpose(from_output(b));
    return to_weight(wide_matmul(output, from_image(a)));
  }

 private:
  Value stack(Value x, std::int64_t rows, std::int64_t columns) const {
    return reshape(x, groups_ == 1 ? Shape{rows, columns} : Shape{groups_, rows, columns});
  }
  /// [rows, taps, G, channels] as a matrix for each group, and back.
  Value split(Value x, std::int64_t taps, std::int64_t channels) const {
    if (groups_ > 1) x = permute(reshape(x, {rows_, taps, groups_, channels}), {2, 0, 1, 3});
    return stack(x, rows_, taps * channels);
  }
  Value join(Value x, std::int64_t taps, std::int64_t channels) const {
    return groups_ == 1 ? x : permute(reshape(x, {groups_, rows_, taps, channels}), {1, 2, 0, 3});
  }

  Value from_image(Value image) const {
    return split(is_pointwise(sizes_) ? image : patches_of(image, sizes_), sizes_.taps(), sizes_.group_inputs());
  }
  Value to_image(Value x) const {
    x = join(x, sizes_.taps(), sizes_.group_inputs());
    return is_pointwise(sizes_) ? reshape(x, sizes_.image) : sum_of_patches(x, sizes_);
  }
  Value from_output(Value output) const { return split(output, 1, sizes_.group_outputs()); }
  Value to_output(Value x) const { return reshape(join(x, 1, sizes_.group_outputs()), sizes_.output); }
  Value from_weight(Value weight) const {
    if (sizes_.taps() > 1) weight = permute(weight, channels_last_order(weight.rank()));
    return stack(weight, sizes_.group_outputs(), depth_);
  }
  Value to_weight(Value x) const {
    if (sizes_.taps() > 1) x = transpose(reshape(x, {sizes_.weight[0], sizes_.taps(), sizes_.group_inputs()}));
    return reshape(x, sizes_.weight);
  }

  ConvolutionSizes sizes_;
  std::int64_t groups_;
  std::int64_t rows_;
  std::int64_t depth_;
};

/// Whether its groups have several outputs for each input, yet too few to fill a tile.
bool multiplies_channels(const ConvolutionSizes& sizes) {
  const std::int64_t inputs = sizes.group_inputs();
  const std::int64_t outputs = sizes.group_outputs();
  return sizes.window.groups > 1 && outputs > inputs && runs_in_lanes(inputs, outputs);
}

/// Such a convolution, on an image that has each group so often that a group has as many outputs as inputs.
Value on_repeated_groups(Op op, Value a, Value b, const ConvolutionSizes& sizes) {
  const std::int64_t copies = sizes.group_outputs() / sizes.group_inputs();
  const Shape once{sizes.image.numel() / sizes.group_inputs(), 1, sizes.group_inputs()};
  const Shape repeated = once.with(1, copies);
  const Shape image = sizes.image.with(-1, sizes.output.back());
  attr::Window window = sizes.window;
  window.groups *= static_cast<std::int32_t>(copies);
  if (op == Op::ConvolutionImage)
    return reshape(reduce(Op::Sum, reshape(wide_convolution(op, a, b, image, window), repeated), {1}), sizes.image);
  const Value wide = reshape(broadcast(reshape(a, once), repeated), image);
  return wide_convolution(op, wide, b, op == Op::Convolution ? sizes.output : sizes.weight, window);
}

Program convolutions_to_matmuls(Program program, bool all) {
  if (std::ranges::none_of(program.nodes, [](const Node& node) { return has(node.op, Convolves); })) return program;
  Rewriter rewriter(std::move(program));
  Builder& builder = rewriter.builder();
  rewriter.visit([&](Id, Node&& node) {
    if (!has(node.op, Convolves)) return builder.append(std::move(node));
    const ConvolutionSizes sizes = ConvolutionSizes::of(builder.program, node);
    if (all || (is_pointwise(sizes) && sizes.window.groups == 1))
      return PatchProduct(sizes).of(node.op, builder[node.inputs[0]], builder[node.inputs[1]]);
    for (Id& input : node.inputs) input = cast(builder[input], node.dtype).id;
    if (multiplies_channels(sizes))
      return on_repeated_groups(node.op, builder[node.inputs[0]], builder[node.inputs[1]], sizes);
    return builder.append(std::move(node));
  });
  return rewriter.finish();
}

}  // namespace

Program lower_convolutions(Program program) { return convolutions_to_matmuls(std::move(program), false); }
Program lower_convolutions_for_gpu(Program program) { return convolutions_to_matmuls(std::move(program), true); }

}  // namespace warmfuse::passes
