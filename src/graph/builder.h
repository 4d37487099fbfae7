#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"

namespace fusile {

/// Builds a graph, and simplifies it on the way: equal nodes are shared, views of views are composed, views of
/// constants are constants, and what changes nothing (a cast to the same dtype, a cat of one piece) adds no node.
/// References to nodes do not survive adding another.
class GraphBuilder {
 public:
  /// With `rounds_once`, a float64 becomes the nearest 16-bit float, and not the nearest to the nearest float32.
  explicit GraphBuilder(bool rounds_once) : rounds_once_(rounds_once) {}
  GraphBuilder() = default;
  /// With no nodes yet, for those of a graph that has these origins.
  explicit GraphBuilder(std::vector<Origin> origins) : graph_{.origins = std::move(origins)} {}

  const Node& operator[](ValueId value) const { return graph_[value]; }
  GraphSignature& signature() { return graph_.signature; }
  const Graph& graph() const { return graph_; }
  Graph finish() && { return std::move(graph_); }

  /// Nodes added from now on are credited to the user's operator `name`.
  void begin_operator(std::string name, int number = -1);
  void credit_to(int origin) { origin_ = origin; }
  /// Has each call check that `left <= right`, if that is not proven. False if it never holds.
  [[nodiscard]] bool require_at_most(const Expr& left, const Expr& right, std::string_view message);
  void prefer_strides(ValueId value, Shape strides);

  ValueId input(int position, DType dtype, Device device, Shape sizes, Shape strides);
  /// `value` is converted to `dtype`.
  ValueId constant(Scalar value, DType dtype, Device device, Shape sizes);
  ValueId iota(Expr value, Device device, Shape sizes);

  /// Any operation but the casts. The operands have equal sizes.
  ValueId apply(ScalarOp op, std::vector<ValueId> operands);
  ValueId cast(ValueId value, DType dtype);
  /// The float32 from which a value is rounded to a narrower float.
  ValueId before_narrowing(ValueId value);
  ValueId bitcast(ValueId value, DType dtype);

  ValueId view(ValueId value, Shape sizes, Shape map);
  ValueId reshape(ValueId value, const Shape& sizes);
  /// Dimension d of the result is dimension `order[d]` of `value`.
  ValueId permute(ValueId value, const std::vector<int>& order);
  /// Aligns the last dimensions, and repeats those of size 1.
  ValueId broadcast(ValueId value, const Shape& sizes);
  ValueId slice(ValueId value, int dim, const Expr& start, const Expr& length, const Expr& step = 1);

  ValueId gather(ValueId source, std::vector<ValueId> indices, op::Gather how);
  /// The pieces have one dtype and rank.
  ValueId cat(std::vector<ValueId> pieces, int dim);
  /// With so many zeros at both ends of the dimension.
  ValueId zero_padded(ValueId value, int dim, const Expr& padding);
  ValueId reduce(ScalarOp combine, ValueId value, std::vector<int> dims);
  /// The sum along `dim` of the products of two tensors of equal sizes, as a matrix product.
  ValueId sum_of_products(ValueId left, ValueId right, int dim, bool is_gemv = false, bool allows_tf32 = false);
  ValueId scan(ScalarOp combine, ValueId value, int dim);
  /// `values` and `indices` have equal sizes, in whose variables `where` is written.
  ValueId scatter(ValueId base, ValueId values, const std::vector<ValueId>& indices, op::Gather where,
                  std::optional<ScalarOp> combine = {});
  ValueId reinterpret(ValueId value, DType dtype, Shape sizes, op::Reinterpret how);

  ValueId call(op::Call call, std::vector<ValueId> operands);
  /// Gives a Call its region.
  void define_as(ValueId call, std::shared_ptr<const Graph> region, bool is_faster, bool attends) {
    auto& how = std::get<op::Call>(graph_.nodes[call].op);
    how.prefers_region = is_faster;
    how.attends = attends;
    graph_.nodes[call].regions = {std::move(region)};
  }
  ValueId result(ValueId call, DType dtype, Device device, Shape sizes, op::Result which);

  /// A node as it is, but for what the passes rely on: no view of a view, and copies before updates. It is not shared.
  ValueId add(Node node);

 private:
  ValueId append(Node node);
  ValueId share(Node node);

  bool rounds_once_ = false;
  Graph graph_;
  int origin_ = -1;
  std::unordered_map<std::string, ValueId> known_;
};

}  // namespace fusile
