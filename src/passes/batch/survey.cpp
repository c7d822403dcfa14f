#include "passes/batch/survey.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "ir/queries.h"
#include "passes/batch/forms.h"

namespace warmfuse::passes::batch {
namespace {

using namespace ir;

// A cell adds a few terms, and those fuse with it. A sum of more collects the losses of examples.
constexpr int min_total_terms = 8;
// A matrix that needs no gradient is a weight, and not one example's data, if so many ops read it.
constexpr int min_weight_uses = 8;
// Nor is one that is computed, unless it is also so large.
constexpr std::int64_t min_weight_elements = 4096;
// An activation that so many products read is taken to be shared by the examples.
constexpr int min_shared_uses = 128;

class Surveyor {
 public:
  explicit Surveyor(const Program& program) : program_(program), forms_(program), notes_(program.nodes.size()) {
    survey_.items.resize(program.nodes.size());
    survey_.all_operands.reserve(2 * program.nodes.size());
  }

  std::optional<Survey> run() {
    if (!find_roots()) return std::nullopt;
    for (Id id = 0; id < program_.size(); ++id) describe(id);
    for (const Id output : program_.outputs) survey_.outputs.push_back(notes_[output].same);
    for (const auto& [target, value] : program_.updates) survey_.updates.push_back({target, notes_[value].same});
    spread_back();
    for (const Id id : anchors_) choose_weight(id);
    flatten_sums();
    return std::move(survey_);
  }

 private:
  struct Notes {
    /// The first node with its value.
    Id same = no_id;
    /// In the recording; and by live nodes, once equal ones have been merged.
    int recorded_uses = 0;
    int uses = 0;
    int terms = 1;
    /// Whether another node may well have its value.
    bool may_repeat = false;
    /// Whether it is a Put, or a view of one. Later passes make those cost their slices.
    bool is_written = false;
    /// Whether it is an input that all examples are likely to share, or a view or a cast of all of one.
    bool is_parameter = false;
    bool reads_input = false;
  };

  Item& item(Id id) { return survey_.items[id]; }

  bool find_roots() {
    int roots = 0;
    const auto add_root = [&](Id id) {
      item(id).is_fixed = true;
      item(id).reach |= Reach{1} << (roots++ % std::numeric_limits<Reach>::digits);
    };
    for (Id id = 0; id < program_.size(); ++id) {
      const Node& node = program_[id];
      for (const Id input : node.inputs) ++notes_[input].recorded_uses;
      if (node.op != Op::Backward) continue;
      add_root(id);
      for (const Id wanted : std::span(node.inputs).subspan(2 * node.attrs.as<attr::Backward>().outputs))
        item(wanted).is_fixed = true;
    }
    for (const Id output : program_.outputs) {
      if (!program_[output].tracked) continue;
      add_root(output);
      leaves_history_ = true;
    }
    return roots <= std::numeric_limits<Reach>::digits;
  }

  /// Each use of a weight records its transpose, its cast or its broadcast afresh.
  bool merges(Id id) {
    const Form& own = forms_[id];
    // A backward pass would free what the two had saved.
    if (item(id).is_fixed || item(id).way == Way::Alone || (own.is_tracked && leaves_history_ && !has(own.op, Linear)))
      return false;
    const std::span<const Id> operands = survey_.operands(id);
    const bool converts = (has(own.op, Rearranges) || own.op == Op::Cast) && notes_[operands[0]].recorded_uses > 1;
    if (own.op == Op::Input || has(own.op, ReadsSlot) ||
        !(converts || std::ranges::all_of(operands, [&](Id operand) { return notes_[operand].may_repeat; }))) {
      return false;
    }
    notes_[id].may_repeat = true;
    words_.assign(1, forms_.number(id));
    words_.insert(words_.end(), operands.begin(), operands.end());
    const auto [number, is_new] = values_(words_);
    if (is_new) firsts_.push_back(id);
    notes_[id].same = firsts_[number];
    return !is_new;
  }

  void describe(Id id) {
    const Node& node = program_[id];
    Notes& notes = notes_[id];
    notes.same = id;
    notes.may_repeat = node.op == Op::Input && notes.recorded_uses > 1;
    const Form& own = forms_.add(id);
    Item& made = item(id);
    made.elements = made.period = own.elements;
    made.base = id;
    made.close_kind = own.close_kind;
    made.act = own.act;
    made.way = own.verdict.way;
    made.obstacle = own.verdict.obstacle;
    made.first_operand = static_cast<int>(survey_.all_operands.size());
    made.operands = static_cast<int>(node.inputs.size());
    made.is_activation = multiplies(node.op) || node.op == Op::Gather || node.op == Op::Scan;
    notes.reads_input = node.op == Op::Input;
    bool reads_tracked = false;
    std::int64_t largest = own.elements;
    for (const Id input : node.inputs) {
      const Item& operand = item(survey_.all_operands.emplace_back(notes_[input].same));
      made.is_activation = made.is_activation || operand.is_activation;
      notes.reads_input = notes.reads_input || notes_[input].reads_input;
      reads_tracked = reads_tracked || forms_[input].is_tracked;
      largest = std::max(largest, operand.elements);
    }
    // The ops on inputs have no weight to tell their places in the code apart, only their shapes.
    made.kind = made.is_activation || !notes.reads_input ? own.kind : own.close_kind;
    notes.is_written = node.op == Op::Put || (kind(node.op) == OpKind::View && notes_[node.inputs[0]].is_written);
    made.is_fixed = made.is_fixed || (node.tracked && !reads_tracked) || is_collective(node.op) ||
                    node.op == Op::Gradient || node.op == Op::Scan || has(node.op, OfScan);
    made.is_live = made.is_fixed || has(node.op, HasEffects);

    if (notes.is_written) set_alone(id, Obstacle::Write);
    if (made.is_fixed && made.way != Way::Join) set_alone(id, Obstacle::Observed);
    if (merges(id)) {
      made.is_live = false;
      return;
    }
    notes.is_parameter = is_parameter(id);
    if (made.way == Way::Window) place_window(id);
    if (made.way == Way::Window || made.way == Way::Source) return;
    if (notes.is_parameter) {
      set_alone(id, Obstacle::Parameter);
    } else if (made.way == Way::Lookup || (multiplies(node.op) && (node.op != Op::Matmul || made.way == Way::Stack))) {
      anchors_.push_back(id);
    } else if (largest > (made.way == Way::Join ? made.operands : 1) * max_member_elements) {
      set_alone(id, Obstacle::Size);
    } else if (own.total_kind >= 0) {
      adds_.push_back(id);
    }
  }

  bool is_parameter(Id id) const {
    const Node& node = program_[id];
    if (node.op == Op::Input)
      return node.tracked || (is_floating(node.dtype) && forms_[id].elements >= min_weight_elements);
    const bool keeps_all = (kind(node.op) == OpKind::View && node.op != Op::Slice) || node.op == Op::Cast;
    return keeps_all && notes_[survey_.operands(id)[0]].is_parameter;
  }

  void set_alone(Id id, Obstacle obstacle) {
    if (item(id).way == Way::Alone) return;
    item(id).way = Way::Alone;
    item(id).obstacle = obstacle;
  }

  void place_window(Id id) {
    Item& window = item(id);
    const Id operand = survey_.operands(id)[0];
    const Item& from = item(operand);
    const Op op = forms_[id].op;
    if (forms_[id].is_tracked != forms_[operand].is_tracked || (op == Op::Slice && from.period != from.elements)) {
      window.way = way_for_shapes(program_[id], program_[operand].shape);
      return;
    }
    window.base = from.base;
    window.offset = from.offset + forms_[id].offset;
    if (op != Op::Slice) window.period = from.period;
  }

  /// Finds the live nodes, their uses and their reach.
  void spread_back() {
    const auto use = [&](Id id) {
      item(id).is_live = true;
      ++notes_[id].uses;
    };
    for (const Id output : survey_.outputs) use(output);
    for (const Update& update : survey_.updates) use(update.value);
    for (Id id = program_.size() - 1; id >= 0; --id) {
      if (!item(id).is_live) continue;
      const std::span<const Id> operands = survey_.operands(id);
      for (const Id operand : operands) use(operand);
      const std::size_t passing =
          forms_[id].op == Op::Backward ? program_[id].attrs.as<attr::Backward>().outputs : operands.size();
      for (const Id operand : operands.first(passing)) {
        if (forms_[operand].is_tracked) item(operand).reach |= item(id).reach;
      }
    }
  }

  bool is_weight(Id id) const {
    const Item& operand = survey_[id];
    const int uses = notes_[id].uses;
    if (operand.elements > max_member_elements) return true;
    if (operand.is_activation) return uses >= min_weight_uses && operand.elements >= min_weight_elements;
    return uses >= (forms_[id].is_tracked && notes_[id].is_parameter ? 2 : min_weight_uses);
  }

  /// A product of one example's rows and one of its vectors, as in attention, is batched whatever their number.
  bool choose_thin_product(Id id) {
    const std::span<Id> operands = std::span(survey_.all_operands).subspan(item(id).first_operand, 2);
    const Shape& shape = program_[id].shape;
    const auto is_own = [&](Id operand) {
      return item(operand).is_activation && notes_[operand].uses < min_shared_uses &&
             item(operand).elements <= max_member_elements;
    };
    if (shape.size() != 2 || (shape[0] != 1 && shape[1] != 1) || !std::ranges::all_of(operands, is_own)) return false;
    const bool is_vector_first = shape[1] != 1;
    const Id vector = operands[is_vector_first ? 0 : 1];
    const Id matrix = operands[is_vector_first ? 1 : 0];
    const bool is_transposed = forms_[matrix].op == Op::Permute && !item(matrix).is_fixed &&
                               forms_[matrix].is_tracked == forms_[survey_.operands(matrix)[0]].is_tracked;
    const Id rows = is_transposed ? survey_.operands(matrix)[0] : matrix;
    const Way way = is_vector_first == is_transposed ? Way::RowDots : Way::RowMix;
    if (way == Way::RowMix && program_[rows].shape[0] > max_summed_rows) return false;
    if (is_transposed) {
      ++notes_[rows].uses;
      item(matrix).is_live = --notes_[matrix].uses > 0;
    }
    operands[0] = rows;
    operands[1] = vector;
    item(id).way = way;
    item(id).kind = forms_.thin_kind(program_[id], way, program_[rows]);
    return true;
  }

  void choose_weight(Id id) {
    const Op op = forms_[id].op;
    if (!item(id).is_live || (op == Op::Matmul && choose_thin_product(id))) return;
    Item& anchor = item(id);
    const Id first = survey_.operands(id)[0];
    const Id second = survey_.operands(id)[1];
    const bool is_product =
        op == Op::Matmul && is_weight(second) && (!is_weight(first) || notes_[second].uses >= notes_[first].uses);
    if (is_product) {
      anchor.way = Way::Product;
      anchor.kind = forms_[id].product_kind;
    }
    const bool shares_second = op == Op::Matmul ? is_product : multiplies(op) && is_weight(second);
    anchor.weight = shares_second ? second : is_weight(first) ? first : no_id;
    if (std::max(anchor.elements, item(shares_second ? first : second).elements) > max_member_elements)
      set_alone(id, Obstacle::Size);
  }

  void flatten_sums() {
    const auto is_inside = [&](Id operand, Id sum) {
      return forms_.number(operand) == forms_.number(sum) && notes_[operand].uses == 1 && !item(operand).is_fixed;
    };
    for (const Id id : adds_) {
      notes_[id].terms = 0;
      for (const Id operand : survey_.operands(id))
        notes_[id].terms += is_inside(operand, id) ? notes_[operand].terms : 1;
    }
    for (const Id id : adds_ | std::views::reverse) {
      if (!item(id).is_live || notes_[id].terms < min_total_terms) continue;
      const int first = static_cast<int>(survey_.all_operands.size());
      for (std::vector<Id> left{id}; !left.empty();) {
        const Id next = left.back();
        left.pop_back();
        if (next != id && !is_inside(next, id)) {
          survey_.all_operands.push_back(next);
          continue;
        }
        item(next).is_live = next == id;
        std::ranges::copy(survey_.operands(next) | std::views::reverse, std::back_inserter(left));
      }
      Item& total = item(id);
      total.way = Way::Total;
      total.kind = forms_[id].total_kind;
      total.first_operand = first;
      total.operands = notes_[id].terms;
    }
  }

  const Program& program_;
  Survey survey_;
  Forms forms_;
  std::vector<Notes> notes_;
  bool leaves_history_ = false;

  Numbering values_;
  std::vector<Id> firsts_;
  std::vector<std::uint64_t> words_;

  std::vector<Id> anchors_;
  std::vector<Id> adds_;
};

}  // namespace

std::optional<Survey> survey(const Program& program) { return Surveyor(program).run(); }

}  // namespace warmfuse::passes::batch
