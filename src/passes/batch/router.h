#pragma once

#include <map>
#include <span>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "ir/builder.h"
#include "passes/batch/feed_writer.h"
#include "passes/batch/survey.h"

namespace warmfuse::passes::batch {

/// Knows where in the batched program each recorded value lies, and brings those that a batch reads together.
///
/// Values that are in order already are read where they are, and others of one batch by a Gather. Those of many batches
/// come from a **pool**: a table to which each of those batches is added once, and which grows in place.
class Router {
 public:
  /// `count` elements of a recorded node. If it has fewer, they repeat.
  struct Read {
    ir::Id node;
    std::int64_t count;
  };
  /// Who reads. One that has once needed a pool keeps to it, so that all sweeps of a loop share their kernels.
  struct Reader {
    Reach reach = 0;
    bool* uses_pool = nullptr;
  };

  Router(const ir::Program& recorded, const Survey& survey, ir::Builder& builder);

  /// `value` has the elements of the `members` end to end.
  void settle(std::span<const ir::Id> members, ir::Value value);
  bool is_settled(ir::Id node) const { return places_[node].value != ir::no_id; }
  /// The elements of the reads end to end, in `shape`.
  ir::Value take(std::span<const Read> reads, const Shape& shape, Reader reader);
  /// One recorded value, in its own shape.
  ir::Value take(ir::Id node, Reader reader);
  /// Adds a copy of a recorded source to the program.
  ir::Value copy_source(ir::Id source) { return feed_.copy_source(source); }
  /// An input that holds one of the `numbers` for each row of `shape`, stretched to that.
  ir::Value row_numbers(std::span<const std::int64_t> numbers, const Shape& shape);

  /// Gives the pools their sizes, and says where the inputs come from.
  InputFeed finish();

 private:
  /// Elements of a node of the batched program, as in `Item`.
  struct Run {
    ir::Id value;
    std::int64_t offset;
    std::int64_t period;
    std::int64_t count;
  };
  struct Place {
    ir::Id value = ir::no_id;
    std::int64_t offset = 0;
  };
  /// Where the rows of each value start in a table.
  using Starts = std::unordered_map<ir::Id, std::int64_t>;
  struct Pool {
    /// The empty table, and then each addition to it.
    std::vector<ir::Id> states;
    Starts starts;
    std::int64_t rows = 0;
  };

  bool can_be_packed(ir::Id node) const;
  ir::Value pack(std::span<const Read> reads, const Shape& shape);
  ir::Value take_numbers(std::span<const Read> reads, const Shape& shape);
  void find_runs(std::span<const Read> reads);

  std::int64_t elements_of(ir::Id value) const { return builder_.program[value].shape.numel(); }
  ir::Value shaped(ir::Id value, const Shape& shape);
  ir::Value take_run(const Run& run, const Shape& shape);
  ir::Value gather_runs(ir::Value table, const Starts& starts, std::span<const Run> runs);
  void thin_out(std::int64_t unit);
  ir::Value collect(const Shape& shape, Reader reader);
  ir::Value through_pool(Pool& pool, std::span<const ir::Id> values, std::int64_t unit);

  const ir::Program& recorded_;
  const Survey& survey_;
  ir::Builder& builder_;
  FeedWriter feed_;
  ir::PerNode<Place> places_;
  /// By the dtype and the length of their rows, and the reach of their readers.
  std::map<std::tuple<DType, std::int64_t, Reach>, Pool> pools_;
  /// What has been made before: reshapes, slices and collections.
  std::unordered_map<cache::Key, ir::Id, cache::KeyHash> made_;
  cache::Hasher hasher_;
  std::vector<Run> runs_;
};

}  // namespace warmfuse::passes::batch
