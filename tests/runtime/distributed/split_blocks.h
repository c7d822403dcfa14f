#pragma once

#include <array>
#include <optional>

#include "ranks.h"

namespace warmfuse::test {

/// Feed-forward blocks whose layers are split over `group`. Each is a chunk of its own.
struct SplitBlocks : nn::Module {
  struct Block : nn::Module {
    explicit Block(const ProcessGroup& group) : up(6, 16, group), down(16, 6, group) {
      register_module("norm", norm);
      register_module("up", up);
      register_module("down", down);
    }
    nn::LayerNorm norm{6};
    dist::ColumnParallelLinear up;
    dist::RowParallelLinear down;
  };

  explicit SplitBlocks(const ProcessGroup& group) : blocks{Block(group), Block(group)} {
    register_module("0", blocks[0]);
    register_module("1", blocks[1]);
  }
  /// `rate` is that of a dropout between the layers, and of one after them.
  Tensor loss(Tensor x, const Tensor& y, double rate = 0) const {
    for (int i = 0; i < 2; ++i) {
      const dist::ChunkScope chunk(i);
      x = x + dropout(blocks[i].down(dropout(gelu(blocks[i].up(blocks[i].norm(x))), rate)), rate);
    }
    return mse_loss(x, y);
  }

  std::array<Block, 2> blocks;
};

struct Layout {
  ProcessGroup tensor = ProcessGroup::self();
  std::optional<ProcessGroup> data = {};
  std::optional<ProcessGroup> stages = {};
  dist::Sharding sharding = dist::Sharding::None;
};

}  // namespace warmfuse::test
