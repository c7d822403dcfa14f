#include <algorithm>

#include "ir/layout.h"
#include "jit/cuda/lowering.h"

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

std::vector<Family> families_of(const Lowering& lowering, const std::vector<PlacedLoop>& loops) {
  std::vector<Family> families;
  for (const PlacedLoop& placed : loops) {
    LoopSpec spec{.kernel = placed.loop.kernel, .form = choose_form(placed.loop)};
    for (const Store& store : spec.kernel.stores) {
      if (lowering.is_state(placed.bases[store.operand])) spec.form.gated.push_back(store.operand);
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
PlacedLoop divert_folds(Lowering& lowering, const codegen::LoopKernel& kernel, StoreKind kind, const Shape& dims,
                        std::vector<Place>& bases) {
  PlacedLoop combine;
  combine.loop.dims = dims;
  std::vector<Step>& steps = combine.loop.kernel.steps;
  for (const Store& store : kernel.stores) {
    if (kind_of(kernel, store) != kind) continue;
    const DType dtype = kernel.operands[store.operand].dtype;
    const Place partials = lowering.scratch(dims.numel() * size_of(dtype));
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
void add_loop(Lowering& lowering, const PlacedLoop& placed, const LoopForm& form, Geometry& geometry, Words& words,
              std::vector<PlacedLoop>& later) {
  const codegen::Loop& loop = placed.loop;
  const LoopGrid grid = choose_grid(loop, form, lowering.gpu.properties.multiprocessors);
  std::vector<Place> bases = placed.bases;
  const auto finish_later = [&](StoreKind kind, const Shape& dims, std::int64_t fold_rows) {
    PlacedLoop combine = divert_folds(lowering, loop.kernel, kind, dims, bases);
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

}  // namespace

void lower_loops(Lowering& lowering, const std::vector<PlacedLoop>& loops) {
  std::vector<PlacedLoop> later;
  for (Family& family : families_of(lowering, loops)) {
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
        add_loop(lowering, *loop, form, geometry, words, later);
      }
      words.resize(1 + form.capacity * size);
      lowering.launch(family.spec, geometry, std::move(words));
    }
  }
  if (!later.empty()) lower_loops(lowering, later);
}

}  // namespace warmfuse::exec::cuda
