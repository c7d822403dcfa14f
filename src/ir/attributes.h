#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <type_traits>

#include "cache/key.h"
#include "ir/label.h"
#include "warmfuse/shape.h"

// What an op needs to know beside its operands. Each op's row in op.h names one of these structs, or none.
namespace warmfuse::ir::attr {

enum class Tag : std::uint8_t {
  None,
  Strides,
  Slot,
  Constant,
  Order,
  Slice,
  Put,
  Axis,
  Axes,
  Sort,
  Check,
  Ranks,
  Backward,
  Number,
  Attention,
  Scan,
  Window,
};

/// A bool that fills a word, as each field of the structs below must.
class Flag {
 public:
  Flag(bool value = false) : word_(value ? 1 : 0) {}
  operator bool() const { return word_ != 0; }

 private:
  std::int64_t word_;
};

struct Strides {
  static constexpr Tag tag = Tag::Strides;
  Shape values;
};

/// A place in the call's scalar table.
struct Slot {
  static constexpr Tag tag = Tag::Slot;
  std::int64_t index;
};

struct Constant {
  static constexpr Tag tag = Tag::Constant;
  std::uint64_t bits;
};

/// For each dimension of the result, the operand's.
struct Order {
  static constexpr Tag tag = Tag::Order;
  Shape values;
};

/// The length is in the node's shape. The step may be negative.
struct Slice {
  static constexpr Tag tag = Tag::Slice;
  std::int64_t axis;
  std::int64_t start;
  std::int64_t step;
};

struct Put {
  static constexpr Tag tag = Tag::Put;
  std::int64_t axis;
  std::int64_t start;
};

struct Axis {
  static constexpr Tag tag = Tag::Axis;
  std::int64_t axis;
};

/// The axes in [first, last).
struct Axes {
  static constexpr Tag tag = Tag::Axes;
  std::int64_t first;
  std::int64_t last;
};

struct Sort {
  static constexpr Tag tag = Tag::Sort;
  std::int64_t axis;
  Flag descending;
};

struct Check {
  static constexpr Tag tag = Tag::Check;
  enum class Kind : std::int64_t {  // NOLINT(performance-enum-size): it fills a word.
    Index,                          ///< Each element is in [0, bound), or equals `exempt`.
    Divisor,                        ///< No element is 0.
    Condition,                      ///< No element is 0, and the label is the whole message.
  };
  Label label = 0;
  Kind kind = Kind::Index;
  std::int64_t bound = 0;
  std::int64_t exempt = 0;
};

/// Of an exchange, or of a Replicate. The defaults are those of a process by itself.
struct Ranks {
  static constexpr Tag tag = Tag::Ranks;
  std::int64_t group = 0;
  std::int64_t size = 1;
  std::int64_t rank = 0;
  /// The root, the receiver or the sender.
  std::int64_t peer = 0;
  /// What is exchanged, for messages. The ranks must agree on it.
  Label label = 0;
  /// It may start before the exchanges that are not early, as no such exchange uses its group.
  Flag early = false;
};

struct Backward {
  static constexpr Tag tag = Tag::Backward;
  std::int64_t outputs;
};

/// Which of several values of the operand this node stands for.
struct Number {
  static constexpr Tag tag = Tag::Number;
  std::int64_t number;
};

/// An `AttentionForm`, with four bits for each step.
struct Attention {
  static constexpr Tag tag = Tag::Attention;
  std::int64_t before;
  std::int64_t after;
  Flag zero_empty_rows;
};

/// The turns take the rows from the first on, or from the last.
struct Scan {
  static constexpr Tag tag = Tag::Scan;
  std::int64_t length;
  Flag reverse;
};

/// How a convolution's kernel moves over an image, along each of up to three axes. Two numbers share a word.
struct Window {
  static constexpr Tag tag = Tag::Window;
  static constexpr int max_axes = 3;
  std::array<std::int32_t, max_axes> stride = {1, 1, 1};
  std::array<std::int32_t, max_axes> dilation = {1, 1, 1};
  /// Before the image. What comes after it follows from the shapes.
  std::array<std::int32_t, max_axes> padding = {};
  std::int32_t groups = 1;
};

/// It has one word for each dimension.
template <class T>
concept PerDimension = std::is_same_v<decltype(T::tag), const Tag> && std::is_same_v<decltype(T::values), Shape>;

/// Its bytes are whole words without padding, so they can be compared and hashed as they are.
template <class T>
concept Fixed = std::is_same_v<decltype(T::tag), const Tag> && std::has_unique_object_representations_v<T> &&
                sizeof(T) % sizeof(std::int64_t) == 0 && sizeof(T) <= max_rank * sizeof(std::int64_t);

}  // namespace warmfuse::ir::attr

namespace warmfuse::ir {

/// One of the structs above, or none. It is kept as words, so that copying, comparing and hashing it ask nothing
/// about the op.
class Attributes {
 public:
  Attributes() = default;
  template <attr::Fixed T>
  Attributes(const T& fields) : size_(sizeof(T) / sizeof(std::int64_t)), tag_(T::tag) {
    std::memcpy(words_.data(), &fields, sizeof(T));
  }
  template <attr::PerDimension T>
  Attributes(const T& list) : size_(static_cast<std::uint8_t>(list.values.size())), tag_(T::tag) {
    std::memcpy(words_.data(), list.values.begin(), sizeof(words_));
  }

  /// Throws an InternalError if it holds another struct.
  template <class T>
  T as() const {
    if (tag_ != T::tag) throw_wrong_struct();
    if constexpr (attr::PerDimension<T>) {
      return {Shape(words())};
    } else {
      T fields{};
      std::memcpy(static_cast<void*>(&fields), words_.data(), sizeof(T));
      return fields;
    }
  }

  attr::Tag tag() const { return tag_; }
  /// In words.
  int size() const { return size_; }

  void hash_into(cache::Hasher& hasher) const { hasher.add_all(words()); }
  /// For a hash that is put together by hand. Needs room for `max_rank` words, as copying them all takes no loop.
  /// Returns the end of those that count.
  std::uint64_t* append_to(std::uint64_t* to) const {
    std::memcpy(to, words_.data(), sizeof(words_));
    return to + size_;
  }

  friend bool operator==(const Attributes& a, const Attributes& b) {
    std::size_t same = 0;  // A loop, as std::equal would call memcmp for a few words.
    while (same < a.size_ && a.words_[same] == b.words_[same]) ++same;
    return same == a.size_ && same == b.size_ && a.tag_ == b.tag_;
  }
  /// The fields in order, such as "[1, 0, 2]".
  friend std::string to_string(const Attributes& attrs) { return to_string(Shape(attrs.words())); }

 private:
  std::span<const std::int64_t> words() const { return {words_.data(), size_}; }
  [[noreturn]] void throw_wrong_struct() const;

  std::array<std::int64_t, max_rank> words_{};
  std::uint8_t size_ = 0;
  attr::Tag tag_ = attr::Tag::None;
};
static_assert(sizeof(Attributes) == sizeof(Shape));

}  // namespace warmfuse::ir
