// Finds one set of axes for several tensors. Take group norm, with the sum over a [2, 8, 40] view of x[2, 32, 10]:
//
//   sum  has the variables n<2, g<8, r<40   and reads x at 320n + 40g + r
//   out  has the variables m<2, c<32, h<10  and reads x at 320m + 10c + h, and the sum at 8m + c//4
//
// 1. Split variables until the reads are affine:  c = 4u + v, so out reads the sum at 8m + u.
// 2. The variables of the first anchor (a reduction, if there is one) are the axes: n, g and r.
// 3. Give each other variable the axis that has the same stride in a read of the same tensor: m = n and u = g. As h
//    has the stride of r but a smaller extent, split r = 10p + q, and then h = q and v = p.
// 4. Variables that no read pins down take the remaining axes in order.
#include "kernel/body/domain.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "kernel/body/axes.h"
#include "kernel/body/scalarize.h"

namespace fusile {
namespace {

constexpr int kMaxAxes = 64;

/// Which axes a variable may stand for.
enum class Kind : uint8_t { Kept, Reduced, Nested, Either };

struct Variable {
  Expr expr;
  Kind kind;
};

struct Anchor : Domain::Anchor {
  std::vector<Scalarizer::Read> reads;
  /// Until it is placed these are its own, and afterwards none.
  std::vector<Variable> variables;
};

class Unifier {
 public:
  explicit Unifier(const Group& group) : graph_(group.graph) {
    for (ValueId value = 0; value < graph_.size(); ++value) {
      if (accumulates(graph_[value])) add_anchor(value, -1);
    }
    // The first anchor gives the axes, so it must have the features.
    std::stable_partition(anchors_.begin(), anchors_.end(), [&](const Anchor& anchor) {
      const auto* how = graph_[anchor.value].as<op::Attention>();
      return how != nullptr && how->has_values();
    });
    if (!anchors_.empty() && is_unstored_scores(graph_, anchors_[0].value)) {
      updates_of_scores_ = group.outputs[0].value;
      return;
    }
    for (int output = 0; output < group.outputs.size(); ++output) add_anchor(group.outputs[output].value, output);
  }

  std::variant<Domain, Refusal> run() {
    split_until_affine();
    axes_ = std::exchange(anchors_[0].variables, {});
    for (size_t next = 1; next < anchors_.size(); ++next) {
      if (!place(next)) return Refusal{"their sizes do not line up"};
    }
    split_until_affine();
    if (axes_.size() > kMaxAxes) return Refusal{"they need too many loops"};

    Domain domain;
    std::vector<Expr> renamed(next_id_);
    for (const Variable& axis : axes_) {
      renamed[axis.expr.id()] = Expr::variable(Role::Axis, static_cast<int>(domain.axes.size()), axis.expr.extent());
      domain.axes.push_back(
          {.extent = axis.expr.extent(), .reduced = axis.kind != Kind::Kept, .nested = axis.kind == Kind::Nested});
    }
    for (Anchor& anchor : anchors_) {
      for (Expr& entry : anchor.index) entry = substitute(entry, Role::Axis, renamed);
      domain.anchors.push_back(anchor);
    }
    if (updates_of_scores_) {
      const Shape& index = domain.anchors[0].index;
      domain.anchors.push_back({*updates_of_scores_, 0, {index.begin(), index.end() - 2}});
    }
    return domain;
  }

 private:
  Expr fresh(const Expr& extent) { return Expr::variable(Role::Axis, next_id_++, extent); }

  void add_anchor(ValueId value, int output) {
    const Node& node = graph_[value];
    Anchor anchor{{value, output}};
    const auto add_variable = [&](const Expr& extent, Kind kind) {
      const Expr& variable = anchor.index.emplace_back(fresh(extent));
      if (variable != 0) anchor.variables.push_back({variable, kind});
    };
    const bool reduces = output < 0 && !node.is<op::Attention>();
    const bool ends_in_keys = is_unstored_scores(graph_, value);
    for (int dim = 0; dim < std::ssize(node.sizes) - (ends_in_keys ? 1 : 0); ++dim) {
      const bool combined = reduces && (node.is<op::Scan>() ? node.as<op::Scan>()->dim == dim : node.sizes[dim] == 1);
      add_variable(graph_[reduces ? node.operands[0] : value].sizes[dim], combined ? Kind::Reduced : Kind::Kept);
    }
    if (output < 0 && !reduces) {
      add_variable(graph_[node.operands[1]].sizes.end()[-2], Kind::Reduced);
      if (ends_in_keys) anchor.index.push_back(Expr(anchor.index.back()));
      add_variable(graph_[node.operands[1]].sizes.back(), Kind::Nested);
    }
    Scalarizer scalarizer(graph_);
    output < 0 ? scalarizer.accumulate(value, anchor.index) : scalarizer.scalarize(value, anchor.index);
    anchor.reads = scalarizer.reads();
    if (output < 0) anchor.reads.push_back({value, own_position(node, anchor.index)});
    // A reduction can only be read at its own point, so those reads are matched first; then the large inputs.
    std::ranges::stable_sort(anchor.reads, std::greater(), [&](const Scalarizer::Read& read) {
      return std::pair(accumulates(graph_[read.source]), element_count(graph_[read.source].sizes).hint());
    });
    anchors_.push_back(std::move(anchor));
  }

  /// Rewrites every expression, and puts `parts` where the variable was listed.
  void replace(const Expr& variable, const Expr& replacement, const std::vector<Expr>& parts = {}) {
    const Replacer replacer = [&](const Expr& found) {
      return found == variable ? std::optional(replacement) : std::nullopt;
    };
    const auto relist = [&](std::vector<Variable>& list) {
      auto position = std::ranges::find(list, variable, &Variable::expr);
      if (position == list.end()) return false;
      const Kind kind = position->kind;
      position = list.erase(position);
      for (const Expr& part : parts) position = list.insert(position, {part, kind}) + 1;
      return true;
    };
    const bool is_axis = relist(axes_);
    for (Anchor& anchor : anchors_) {
      if (!relist(anchor.variables) && !is_axis) continue;
      for (Expr& entry : anchor.index) entry = substitute(entry, replacer);
      for (Scalarizer::Read& read : anchor.reads) read.position = substitute(read.position, replacer);
    }
  }

  /// Returns the inner part.
  Expr split(const Split& how) {
    const Expr outer = fresh(*exact_div(how.variable.extent(), how.inner_extent));
    Expr inner = fresh(how.inner_extent);
    replace(how.variable, outer * how.inner_extent + inner, {outer, inner});
    return inner;
  }

  void split_until_affine() {
    for (const Anchor& anchor : anchors_) {
      const auto split_all = [&](const Expr& expr) {
        while (const auto how = find_split(expr)) split(*how);
      };
      std::ranges::for_each(anchor.index, split_all);
      for (const Scalarizer::Read& read : anchor.reads) split_all(read.position);
    }
  }

  Expr points(Kind kind) const {
    Expr count = 1;
    for (const Variable& axis : axes_) count *= kind == Kind::Either || axis.kind == kind ? axis.expr.extent() : 1;
    return count;
  }

  bool is_free_for(const Anchor& anchor, const Variable& variable, const Variable& axis) const {
    return (variable.kind == Kind::Either || variable.kind == axis.kind) && !mentions(anchor.index, axis.expr);
  }

  /// Identifies one more variable with an axis, given that two reads should fall on the same element.
  bool match(const Anchor& anchor, const Expr& position, const Expr& placed_position) {
    for (const Variable& variable : anchor.variables) {
      const auto own = linear_in(position, variable.expr);
      if (!own || own->coefficient == 0) continue;
      for (const Variable& axis : axes_) {
        const auto other = linear_in(placed_position, axis.expr);
        if (!other || other->coefficient != own->coefficient || !is_free_for(anchor, variable, axis)) continue;
        Expr from = variable.expr;
        Expr to = axis.expr;
        if (from.extent() != to.extent()) {
          if (exact_div(to.extent(), from.extent())) {
            to = split({to, from.extent()});
          } else if (exact_div(from.extent(), to.extent())) {
            from = split({from, to.extent()});
          } else {
            continue;
          }
        }
        replace(from, to);
        return true;
      }
    }
    return false;
  }

  /// Lets the anchor's unmatched variables of one kind run over the axes that are left for them.
  bool fill(Anchor& anchor, Kind kind) {
    Shape own;
    Shape own_extents;
    for (const Variable& variable : anchor.variables) {
      if (variable.kind != kind) continue;
      own.push_back(variable.expr);
      own_extents.push_back(variable.expr.extent());
    }
    Shape spare;
    Shape spare_extents;
    for (const Variable& axis : axes_) {
      if (!is_free_for(anchor, {0, kind}, axis)) continue;
      spare.push_back(axis.expr);
      spare_extents.push_back(axis.expr.extent());
    }
    if (element_count(own_extents) != element_count(spare_extents)) return false;
    const Shape index = unflatten_index(flatten_index(spare, spare_extents), own_extents);
    for (size_t i = 0; i < own.size(); ++i) replace(own[i], index[i]);
    return true;
  }

  bool place(size_t next) {
    Anchor& anchor = anchors_[next];
    const bool covers_all = anchor.output >= 0 && element_count(graph_[anchor.value].sizes) == points(Kind::Either);
    for (Variable& variable : anchor.variables) variable.kind = covers_all ? Kind::Either : variable.kind;
    for (const Scalarizer::Read& read : anchor.reads) {
      for (size_t placed = 0; placed < next && !anchor.variables.empty(); ++placed) {
        for (const Scalarizer::Read& other : anchors_[placed].reads) {
          while (other.source == read.source && match(anchor, read.position, other.position)) {
          }
        }
      }
    }
    if (covers_all) return fill(anchor, Kind::Either);
    // Attention's statistics leave the features' axes spare.
    const bool is_placed =
        points(Kind::Nested) != 1 && std::ranges::count(anchor.variables, Kind::Kept, &Variable::kind) == 0;
    return (is_placed || fill(anchor, Kind::Kept)) &&
           (anchor.output >= 0 || (fill(anchor, Kind::Reduced) && fill(anchor, Kind::Nested)));
  }

  const Graph& graph_;
  std::vector<Anchor> anchors_;
  std::vector<Variable> axes_;
  /// They are the only output, and have the scores' own index.
  std::optional<ValueId> updates_of_scores_;
  int next_id_ = 0;
};

}  // namespace

Expr own_position(const Node& node, Shape index) {
  index.resize(node.sizes.size());
  for (size_t dim = 0; dim < index.size(); ++dim) index[dim] = node.sizes[dim] == 1 ? 0 : index[dim];
  return flatten_index(index, node.sizes);
}

std::variant<Domain, Refusal> find_domain(const Group& group) { return Unifier(group).run(); }

}  // namespace fusile
