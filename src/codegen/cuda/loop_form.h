#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "codegen/loop_builder.h"

// How a loop is laid out on a GPU's threads. Its kernel takes one struct of 64-bit words.
namespace warmfuse::codegen::cuda {

enum class Mapping : std::uint8_t {
  Flat,      ///< Each thread takes vectors from anywhere in the loop.
  Tiled,     ///< Threads lie along a row, and hold it in registers. Without row reductions, rows are cut into chunks.
  LongRows,  ///< A block takes a row in pieces, and each sweep computes what it needs again.
};

/// What a kernel bakes in beyond its steps.
struct LoopForm {
  Mapping mapping = Mapping::Flat;
  int vector = 1;       ///< The neighbouring elements that a thread loads at once.
  int items = 1;        ///< The vectors of a row that it holds.
  int row_threads = 1;  ///< The threads along a row.
  int threads = 256;
  int outer_rank = 0;  ///< The dimensions, before the last, that are not of size 1.
  bool wide = false;   ///< Whether offsets need 64 bits.
  /// The most loops that one launch runs.
  int capacity = 1;
  /// The operands that are state: they are written only while no check has failed.
  std::vector<int> gated;

  friend bool operator==(const LoopForm&, const LoopForm&) = default;
};
/// Takes each operand's base to be aligned to 16 bytes.
LoopForm choose_form(const Loop& loop);

struct LoopSpec {
  LoopKernel kernel;
  LoopForm form;
};
void hash_into(cache::Hasher& hasher, const LoopSpec& spec);
std::string emit(const LoopSpec& spec, std::string_view name);
/// The dynamic shared memory that a launch needs.
int shared_bytes(const LoopSpec& spec);

/// Its form with half and with twice the threads, where the kernel allows.
std::vector<LoopForm> other_block_sizes(const LoopSpec& spec);

/// What a store does with its value.
enum class StoreKind : std::uint8_t { Plain, Scatter, ColumnFold, TotalFold };
StoreKind kind_of(const LoopKernel& kernel, const Store& store);
/// Whether each step is a reduction whose result the kernel needs for every row, and not only in a total.
std::vector<bool> row_reductions(const LoopKernel& kernel);

/// A column fold writes one row for each part of each span, and a total one value for each block. Where there is more
/// than one, another launch must combine them.
struct LoopGrid {
  std::int64_t blocks = 1;
  std::int64_t parts = 1;  ///< The blocks that share the rows of one span.
  std::int64_t part_rows = 1;
  std::int64_t chunks = 1;  ///< The blocks that share a row.
};
LoopGrid choose_grid(const Loop& loop, const LoopForm& form, int multiprocessors);

/// Where one loop's arguments are among its words. The struct holds their count, and then `capacity` such lists.
struct LoopWords {
  static constexpr int first_block = 0;
  static constexpr int gate = 1;  ///< The address of a word that is not 0 once a check has failed.
  static constexpr int blocks = 2;
  static constexpr int columns = 3;
  static constexpr int rows = 4;  ///< Flat: the vectors of the whole loop. Otherwise the rows of a span.
  static constexpr int parts = 5;
  static constexpr int part_rows = 6;
  static constexpr int chunks = 7;
  /// One per outer dimension: the vectors of a row, and then the size of each outer dimension but the first.
  static constexpr int divisors = 8;

  /// Each is -1 if the operand has no such word.
  struct Operand {
    int address = -1;
    int outer_strides = -1;
    int column_stride = -1;
    int index_stride = -1;
  };

  LoopWords(const LoopKernel& kernel, const LoopForm& form);

  std::vector<Operand> operands;
  int size = 0;
};

/// The words of one loop, with 0 for the first block and the gate. An address holds the operand's offset from its base:
/// in bytes, or for a position in elements.
std::vector<std::int64_t> arguments_of(const Loop& loop, const LoopForm& form, const LoopGrid& grid);

}  // namespace warmfuse::codegen::cuda
