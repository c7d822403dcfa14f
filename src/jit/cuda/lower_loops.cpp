#include <algorithm>
#include <span>
#include <string>

#include "ir/layout.h"
#include "jit/cuda/lowering.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

using namespace codegen::cuda;
using codegen::Step;
using codegen::Store;

// A kernel's parameters may take 32,764 bytes.
constexpr int most_words = 4090;

/// Loops that have the same kernel.
struct Family {
  cache::Key key;
  LoopSpec spec;
  std::vector<const PlacedLoop*> loops;
};

/// If a loop only copies, and reads down the columns of matrices whose rows it writes, launches a kernel that turns
/// tiles round in shared memory. A loop kernel would use a few bytes of each line that it reads.
bool launch_as_transpose(LaunchWriter& writer, const PlacedLoop& placed) {
  const auto& [kernel, dims, bindings, fold_rows] = placed.loop;
  if (kernel.steps.size() != 1 || kernel.steps[0].kind != Step::Kind::Load || kernel.stores.size() != 1 ||
      kind_of(kernel, kernel.stores[0]) != StoreKind::Plain) {
    return false;
  }
  const int from = kernel.steps[0].operand;
  const int to = kernel.stores[0].operand;
  const Shape& read = bindings[from].layout.strides;
  const Shape& written = bindings[to].layout.strides;
  const int last = dims.size() - 1;
  const auto axis = static_cast<int>(std::ranges::find(read, 1) - read.begin());
  if (axis >= last || dims.size() > 4 || read.back() <= 1 || written.back() != 1 ||
      std::min(dims[axis], dims.back()) < transpose_tile / 2 || writer.is_state(placed.bases[to])) {
    return false;
  }
  const DType dtype = kernel.operands[from].dtype;
  Words words;
  for (const int operand : {to, from})
    words.add(placed.bases[operand] + bindings[operand].layout.offset * size_of(dtype));
  words.add(dims[axis]).add(dims.back()).add(written[axis]).add(read.back());
  for (int other = 0; other < last; ++other) {
    if (other != axis) words.add(dims[other]).add(written[other]).add(read[other]);
  }
  for (int missing = dims.size(); missing < 4; ++missing) words.add(1).add(0).add(0);
  const std::int64_t tiles = divide_up(dims[axis], transpose_tile) * divide_up(dims.back(), transpose_tile);
  writer.launch_fixed({FixedKind::Transpose, dtype}, tiles * (dims.numel() / dims[axis] / dims.back()),
                      std::move(words));
  return true;
}

std::vector<Family> families_of(const LaunchWriter& writer, std::span<const PlacedLoop> loops) {
  std::vector<Family> families;
  for (const PlacedLoop& placed : loops) {
    LoopSpec spec{.kernel = placed.loop.kernel, .form = choose_form(placed.loop)};
    for (const Store& store : spec.kernel.stores) {
      if (writer.is_state(placed.bases[store.operand])) spec.form.gated.push_back(store.operand);
    }
    cache::Hasher hasher;
    hash_into(hasher, spec);
    const cache::Key key = hasher.finish();
    auto family = std::ranges::find(families, key, &Family::key);
    if (family == families.end()) family = families.insert(family, {.key = key, .spec = std::move(spec), .loops = {}});
    family->loops.push_back(&placed);
  }
  return families;
}

/// Points the folds of one kind at partial results of the shape `dims`, and returns the loop that combines those.
PlacedLoop divert_folds(LaunchWriter& writer, const codegen::LoopKernel& kernel, StoreKind kind, const Shape& dims,
                        std::vector<Place>& bases) {
  PlacedLoop combine;
  combine.loop.dims = dims;
  std::vector<Step>& steps = combine.loop.kernel.steps;
  for (const Store& store : kernel.stores) {
    if (kind_of(kernel, store) != kind) continue;
    const DType dtype = kernel.operands[store.operand].dtype;
    const Place partials = writer.scratch(dims.numel() * size_of(dtype));
    steps.push_back({.kind = Step::Kind::Load,
                     .dtype = dtype,
                     .operand = combine.add_operand(dtype, partials, ir::dense_strides(dims), false)});
    if (kind == StoreKind::TotalFold) {
      steps.push_back(
          {.kind = Step::Kind::Reduce, .dtype = dtype, .op = store.op, .args = {static_cast<int>(steps.size()) - 1}});
    }
    const Place result = std::exchange(bases[store.operand], partials);
    const int operand = combine.add_operand(dtype, result, {0, kind == StoreKind::ColumnFold ? 1 : 0}, true);
    combine.loop.bindings.back().folded = true;
    combine.loop.kernel.stores.push_back(
        {.operand = operand, .value = static_cast<int>(steps.size()) - 1, .op = store.op});
  }
  return combine;
}

/// Adds one loop's words to a launch, and to `later` the loops that finish its folds.
void add_loop(LaunchWriter& writer, const PlacedLoop& placed, const LoopForm& form, Geometry& geometry, Words& words,
              std::vector<PlacedLoop>& later) {
  const codegen::Loop& loop = placed.loop;
  const LoopGrid grid = choose_grid(loop, form, writer.gpu.properties.multiprocessors);
  std::vector<Place> bases = placed.bases;
  const auto finish_later = [&](StoreKind kind, const Shape& dims, std::int64_t fold_rows) {
    PlacedLoop combine = divert_folds(writer, loop.kernel, kind, dims, bases);
    combine.loop.fold_rows = fold_rows;
    if (!combine.bases.empty()) later.push_back(std::move(combine));
  };
  if (grid.parts > 1) finish_later(StoreKind::ColumnFold, {grid.blocks / grid.chunks, loop.dims.back()}, grid.parts);
  if (grid.blocks > 1) finish_later(StoreKind::TotalFold, {1, grid.blocks}, 0);

  std::vector<Place> places;
  for (const std::int64_t word : arguments_of(loop, form, grid)) places.push_back({zero_slot, word});
  places[LoopWords::first_block].offset = geometry.blocks;
  places[LoopWords::gate] = error_word_place;
  const LoopWords layout(loop.kernel, form);
  for (std::size_t i = 0; i < bases.size(); ++i) {
    Place& address = places[layout.operands[i].address];
    address = bases[i] + address.offset;
  }
  for (const Place& place : places) words.add(place);
  geometry.blocks += grid.blocks;
}

void lower_families(LaunchWriter& writer, std::vector<Family> families) {
  std::vector<PlacedLoop> later;
  for (Family& family : families) {
    LoopForm& form = family.spec.form;
    const int size = LoopWords(family.spec.kernel, form).size;
    // Few capacities make few kernels, and large parameters are slow to launch.
    const auto count = std::ssize(family.loops);
    form.capacity = std::min(count == 1 ? 1 : count <= 16 ? 16 : 256, most_words / size);
    for (std::int64_t first = 0; first < count; first += form.capacity) {
      const std::int64_t taken = std::min<std::int64_t>(form.capacity, count - first);
      Geometry geometry{.blocks = 0, .threads = form.threads, .shared_bytes = shared_bytes(family.spec)};
      Words words;
      words.add(taken);
      for (const PlacedLoop* loop : std::span(family.loops).subspan(first, taken)) {
        add_loop(writer, *loop, form, geometry, words, later);
      }
      words.resize(1 + form.capacity * size);
      writer.launch(family.spec, geometry, std::move(words));
    }
  }
  if (!later.empty()) lower_families(writer, families_of(writer, later));
}

std::string way_of(const LoopForm& form) { return fmt::format("blocks of {}", form.threads); }

}  // namespace

void lower_loops(LaunchWriter& writer, const std::vector<PlacedLoop>& loops) {
  if (loops.size() != 1 || !launch_as_transpose(writer, loops[0])) lower_families(writer, families_of(writer, loops));
}

void lower_tunable_loop(Lowering& lowering, const PlacedLoop& placed) {
  const Shape& dims = placed.loop.dims;
  if (dims.numel() < least_tuned_elements) return lower_loops(lowering, {placed});
  if (launch_as_transpose(lowering, placed)) return;
  const Family usual = families_of(lowering, {&placed, 1}).front();
  const std::vector<LoopForm> forms = other_block_sizes(usual.spec);
  const auto rivals = [forms] {
    std::vector<std::string> ways;
    ways.reserve(forms.size());
    for (const LoopForm& form : forms) ways.push_back(way_of(form));
    return ways;
  };
  const auto lower = [forms, placed](LaunchWriter& writer, std::string_view way) {
    std::vector<Family> families = families_of(writer, {&placed, 1});
    const auto form = std::ranges::find(forms, way, way_of);
    if (form != forms.end()) families.front().spec.form = *form;
    lower_families(writer, std::move(families));
    return true;
  };
  cache::Hasher bucket;
  add_to_bucket(bucket.add(usual.key), {dims.numel() / dims.back(), dims.back(), placed.loop.fold_rows});
  lowering.choose({.name = fmt::format("{} over {}", name_of(usual.spec), dims),
                   .bucket = bucket.finish(),
                   .rivals = rivals,
                   .lower = lower,
                   .results = results_of(lowering, placed)});
}

std::vector<Written> results_of(const LaunchWriter& writer, const PlacedLoop& placed) {
  const auto& [kernel, dims, bindings, fold_rows] = placed.loop;
  std::vector<Written> results;
  for (const Store& store : kernel.stores) {
    const StoreKind kind = kind_of(kernel, store);
    if (kind == StoreKind::Scatter || writer.is_state(placed.bases[store.operand])) return {};
    const ir::Layout& layout = bindings[store.operand].layout;
    const DType dtype = kernel.operands[store.operand].dtype;
    Written& result = results.emplace_back(
        Written{placed.bases[store.operand] + layout.offset * size_of(dtype), dtype, dims, layout.strides});
    if (kind == StoreKind::Plain) {
      for (int axis = 0; axis < dims.size(); ++axis) result.shape[axis] = layout.strides[axis] == 0 ? 1 : dims[axis];
    } else {
      result.shape = {kind == StoreKind::ColumnFold ? dims.numel() / fold_rows : 1};
      result.strides = {1};
    }
  }
  return results;
}

}  // namespace warmfuse::exec::cuda
