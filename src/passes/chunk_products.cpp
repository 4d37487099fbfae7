// A language model's logits are its largest tensor, yet only a few numbers for each row are wanted of them. So
//
//     losses = logsumexp(x @ w)                       becomes    cat(logsumexp(x[:1024] @ w), ...)
//
// The backward computes the logits again, and has saved each row's total. So it can go by columns, which leaves a sum
// over the chunks only for the smaller of its two gradients:
//
//     g = slope(x @ w), dw = x.T @ g, dx = g @ w.T    becomes    g0 = slope(x @ w[:, :4096]), ...
//                                                                dw = cat(x.T @ g0, ...), dx = g0 @ w[:, :4096].T + ...

#include <algorithm>
#include <numeric>
#include <set>

#include "graph/dot.h"
#include "passes/chunk.h"
#include "passes/chunk_batches.h"
#include "passes/passes.h"
#include "passes/product_cost.h"

namespace fusile {
namespace {

constexpr int64_t kMinBytes = int64_t{128} << 20;
/// The columns exceed the depth more than so many times, which the hidden layer of a feed-forward block does not.
constexpr int64_t kMinWidening = 8;
/// A chunk is a multiple of this, which fills any product's tiles.
constexpr int64_t kGrain = 128;
constexpr int64_t kMinChunks = 4;
constexpr int64_t kMaxChunks = 8;

constexpr int kRows = 0;
constexpr int kColumns = 1;

/// A tensor's dimensions, sorted into the rows and the columns of a matrix.
struct Flattened {
  std::array<Shape, 2> parts;  ///< the sizes, with 1 for each dimension of the other kind

  Flattened(const Shape& sizes, const std::function<bool(int dim)>& is_column) : parts{sizes, sizes} {
    for (int dim = 0; dim < std::ssize(sizes); ++dim) parts[is_column(dim) ? kRows : kColumns][dim] = 1;
  }
  Shape sizes() const { return {element_count(parts[kRows]), element_count(parts[kColumns])}; }
  Shape index_at(const Shape& position) const {
    Shape index = unflatten_index(position[kRows], parts[kRows]);
    std::ranges::transform(index, unflatten_index(position[kColumns], parts[kColumns]), index.begin(), std::plus());
    return index;
  }
  /// Views a matrix of `sizes()` as the tensor. Where it has been reduced, so is the tensor.
  ValueId unflatten(GraphBuilder& out, ValueId matrix) const {
    Shape whole(parts[kRows].size(), 1);
    Shape map(2);
    for (const int axis : {kRows, kColumns}) {
      if (out[matrix].sizes[axis] == 1) continue;
      map[axis] = flatten_index(index_variables(Role::Dim, parts[axis]), parts[axis]);
      std::ranges::transform(whole, parts[axis], whole.begin(), std::multiplies());
    }
    return out.view(matrix, whole, map);
  }
};

/// Some products, and the values that have an element for each of theirs.
struct Region {
  std::vector<ValueId> products;
  std::map<ValueId, int> column_dims;  ///< of those wide values
  std::set<ValueId> exits;             ///< the other nodes that read one
};

/// The dimension of a view that alone runs along the operand's `dim`.
std::optional<int> dim_along(const Node& view, int dim) {
  Shape map = view.as<op::View>()->map;
  std::vector<Expr> own = variables(std::exchange(map[dim], 0));
  std::erase_if(own, [](const Expr& variable) { return variable.role() != Role::Dim; });
  return own.size() == 1 && !mentions(map, own[0]) ? std::optional(own[0].id()) : std::nullopt;
}

/// Nothing if the caller or a library needs a wide value, or if a view mixes the columns with the rows.
std::optional<Region> region_of(const Graph& graph, std::span<const int> uses, std::vector<ValueId> products) {
  Region region{std::move(products)};
  auto& column_dims = region.column_dims;
  for (const ValueId product : region.products) column_dims[product] = 1;
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    for (const ValueId operand : node.operands) {
      if (uses[value] == 0 || !column_dims.contains(operand)) continue;
      if (node.is<op::Reduce>() || node.is<op::Gather>() || node.is<op::Dot>()) {
        region.exits.insert(value);
        continue;
      }
      const std::optional<int> dim = node.is<op::View>() ? dim_along(node, column_dims[operand]) : column_dims[operand];
      const bool is_elementwise = node.is<op::View>() || node.is<op::Apply>() || node.is<op::Cat>();
      if (!is_elementwise || !dim || column_dims.try_emplace(value, *dim).first->second != *dim) return {};
    }
  }
  const auto is_wide = [&](ValueId value) { return column_dims.contains(value); };
  if (std::ranges::any_of(graph.signature.outputs, is_wide, &GraphSignature::Output::value) ||
      std::ranges::any_of(graph.signature.mutations, is_wide, &GraphSignature::Mutation::value))
    return {};
  return region;
}

/// Where a product's rows or columns are cut.
class Cuts {
 public:
  Cuts(const Expr& extent, int64_t depth, int cores)
      : count_(std::min(std::clamp(extent.hint() / (kLengthOverDepth * depth), kMinChunks, kMaxChunks),
                        extent.hint() / kGrain)) {
    // A chunk's part of the gradient is [length, depth]. In multiples of this, its tiles fill whole waves of the cores.
    const int64_t wave = kGrain * cores / std::gcd<int64_t>(cores, divide_up(depth, kTileWidth));
    if (extent.constant() < kMinWaves * wave * count_) return;
    grain_ = wave;
    const int64_t nearest_waves = (2 * extent.hint() / (wave * count_) + 1) / 2;
    count_ = divide_up(extent.hint(), nearest_waves * wave);
  }

  int64_t count() const { return count_; }

  /// A pool keeps a freed block that is too small for the next chunk. So none is longer than the first, and the last is
  /// no mere remainder.
  Expr start(const Expr& whole, int64_t number) const {
    if (number == count_) return whole;
    return grain_ * min(ceil_div(whole * number, grain_ * count_), max(ceil_div(whole - kGrain + 1, grain_) - 1, 0));
  }

 private:
  /// Each chunk reads the other factor again, so it should be so many times as large.
  static constexpr int64_t kLengthOverDepth = 2;
  static constexpr int64_t kTileWidth = 256;
  /// With fewer, one wave more or less would make the chunks too unequal.
  static constexpr int64_t kMinWaves = 3;

  int64_t count_;
  int64_t grain_ = kGrain;
};

class Chunker {
 public:
  Chunker(const Graph& graph, const Region& region, int axis, const TargetInfo& target)
      : graph_(graph), region_(region), axis_(axis), target_(target), follows_(graph.size()) {
    for (ValueId value = 0; value < graph.size(); ++value) {
      follows_[value] = region.column_dims.contains(value) ||
                        std::ranges::any_of(graph[value].operands, [&](ValueId operand) { return follows_[operand]; });
    }
  }

  /// Of the results to which every chunk adds.
  int64_t accumulated_bytes() const {
    int64_t bytes = 0;
    for (const ValueId exit : region_.exits) bytes += is_accumulated(graph_[exit]) ? graph_[exit].hinted_bytes() : 0;
    return bytes;
  }

  /// Also renames the `tracked` values. Throws Unchunkable.
  Graph run(std::vector<ValueId>& tracked) const {
    // All chunks come where the last exit was, so what follows from the products waits until then.
    std::vector<ValueId> order(graph_.size());
    std::iota(order.begin(), order.end(), 0);
    const auto end = order.begin() + *region_.exits.rbegin() + 1;
    const std::span<const ValueId> waiting(
        std::stable_partition(order.begin(), end, [&](ValueId value) { return !follows_[value]; }), end);
    const std::vector<int> uses = count_uses(graph_);
    if (std::ranges::any_of(waiting, [&](ValueId value) { return uses[value] > 0 && graph_[value].is<op::Call>(); }))
      throw Unchunkable();

    std::map<ValueId, ValueId> results;
    std::vector<ValueId> renamed = tracked;
    const auto replace = [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
      if (value == waiting.front()) results = all_chunks(out);
      out.credit_to(node.origin);
      const ValueId result = results.contains(value) ? results.at(value) : out.add(node);
      for (size_t k = 0; k < tracked.size(); ++k) renamed[k] = tracked[k] == value ? result : renamed[k];
      return result;
    };
    Graph chunked = Rewriter::run(graph_, replace, order);
    tracked = renamed;
    return chunked;
  }

 private:
  int wide_operand(const Node& exit) const { return region_.column_dims.contains(exit.operands[0]) ? 0 : 1; }
  int column_dim(const Node& exit) const { return region_.column_dims.at(exit.operands[wide_operand(exit)]); }
  bool reduces_columns(const Node& exit) const {
    if (exit.is<op::Dot>()) return column_dim(exit) != wide_operand(exit);
    return !exit.is<op::Reduce>() || std::ranges::count(exit.as<op::Reduce>()->dims, column_dim(exit)) > 0;
  }
  bool is_accumulated(const Node& exit) const { return reduces_columns(exit) == (axis_ == kColumns); }

  /// What is cut into chunks: a gather's result, or else the wide operand.
  Flattened domain_of(const Node& exit) const {
    if (const auto* gather = exit.as<op::Gather>()) {
      const Shape index = index_variables(Role::Dim, exit.sizes);
      return {exit.sizes, [&](int dim) { return exit.sizes[dim] != 1 && !mentions(gather->map, index[dim]); }};
    }
    return {graph_[exit.operands[wide_operand(exit)]].sizes, [&](int dim) { return dim == column_dim(exit); }};
  }

  void check(const Node& exit) const {
    const int wide = wide_operand(exit);
    bool is_served = wide == 0;
    if (exit.is<op::Gather>()) is_served &= axis_ == kRows;
    if (exit.is<op::Reduce>())
      is_served &= reduces_columns(exit) || element_count(exit.sizes) == domain_of(exit).sizes()[1];
    if (exit.is<op::Dot>())
      is_served = exit.sizes.size() == 2 && exit.operands.size() == 2 && !follows_[exit.operands[1 - wide]];
    if (!is_served) throw Unchunkable();
  }

  std::map<ValueId, ValueId> all_chunks(Rewriter& out) const {
    for (const ValueId exit : region_.exits) check(graph_[exit]);
    const Node& product = graph_[region_.products[0]];
    const Cuts cuts(product.sizes[axis_], std::max<int64_t>(depth_of(graph_, product).hint(), 1), target_.cores);
    const int64_t most_computed = 2 * std::ssize(region_.products) * element_count(product.sizes).hint();
    int64_t computed = 0;
    std::map<ValueId, std::vector<ValueId>> pieces;
    for (int64_t number = 0; number < cuts.count(); ++number) {
      Chunk chunk(graph_, out, follows_, element_count(product.sizes).hint() / 2, axis_);
      for (const ValueId exit : region_.exits) {
        const Expr whole = domain_of(graph_[exit]).sizes()[axis_];
        const Expr start = cuts.start(whole, number);
        const Expr end = cuts.start(whole, number + 1);
        if (start != end) add_piece(out, chunk, exit, start, end - start, pieces[exit]);
      }
      // Exits that view the rows differently each compute their own.
      computed += chunk.product_elements(kGrain);
      if (computed > most_computed) throw Unchunkable();
    }
    std::map<ValueId, ValueId> results;
    for (const auto& [exit, own] : pieces) results[exit] = joined(out, graph_[exit], own);
    return results;
  }

  void add_piece(Rewriter& out, Chunk& chunk, ValueId value, const Expr& start, const Expr& length,
                 std::vector<ValueId>& pieces) const {
    const Node& exit = graph_[value];
    const Flattened domain = domain_of(exit);
    Shape sizes = domain.sizes();
    sizes[axis_] = length;
    Shape position = index_variables(Role::Dim, sizes);
    position[axis_] += start;
    const int wide = wide_operand(exit);
    ValueId piece = chunk.part(exit.is<op::Gather>() ? value : exit.operands[wide], domain.index_at(position), sizes);

    out.credit_to(exit.origin);
    const auto* reduce = exit.as<op::Reduce>();
    if (reduce != nullptr) piece = out.reduce(reduce->combine, piece, {reduces_columns(exit) ? kColumns : kRows});
    if (exit.is<op::Dot>()) {
      out.prefer_strides(piece, contiguous_strides(sizes));
      std::vector<ValueId> operands(2, out.renamed(exit.operands[1 - wide]));
      std::vector<bool> are_transposed(2, is_transposed(exit, 1 - wide));
      are_transposed[wide] = column_dim(exit) == 0;
      operands[wide] = are_transposed[wide] ? out.permute(piece, {1, 0}) : piece;
      if (is_accumulated(exit)) operands[1 - wide] = out.slice(operands[1 - wide], wide, start, length);
      piece = chunk.multiply(exit, operands, are_transposed);
    }
    if (is_accumulated(exit)) {
      piece = out.cast(piece, math_dtype(exit.dtype));
      if (!pieces.empty()) piece = out.apply(reduce != nullptr ? reduce->combine : ScalarOp::Add, {pieces[0], piece});
      pieces.clear();
    }
    // As an operator's result, it may be stored so that the chunk is freed.
    out.prefer_strides(piece, contiguous_strides(out[piece].sizes));
    pieces.push_back(piece);
  }

  ValueId joined(Rewriter& out, const Node& exit, const std::vector<ValueId>& pieces) const {
    out.credit_to(exit.origin);
    if (exit.is<op::Dot>()) return out.cast(out.cat(pieces, wide_operand(exit)), exit.dtype);
    const ValueId whole = domain_of(exit).unflatten(out, out.cat(pieces, axis_));
    // It may reduce some of the rows too.
    const auto* reduce = exit.as<op::Reduce>();
    return out[whole].sizes == exit.sizes || reduce == nullptr ? whole
                                                               : out.reduce(reduce->combine, whole, reduce->dims);
  }

  const Graph& graph_;
  const Region& region_;
  int axis_;
  const TargetInfo& target_;
  std::vector<bool> follows_;
};

/// The first of the products, and any that meet it elementwise, as a teacher's logits meet a student's.
std::vector<ValueId> take_group(const Graph& graph, std::span<const int> uses, std::vector<ValueId>& products) {
  std::vector<bool> is_in(graph.size());
  const auto is_marked = [&](ValueId value) { return static_cast<bool>(is_in[value]); };
  const auto is_elementwise = [&](ValueId value) {
    return uses[value] > 0 &&
           (graph[value].is<op::Apply>() || graph[value].is<op::View>() || graph[value].is<op::Cat>());
  };
  is_in[products[0]] = true;
  for (ValueId value = products[0]; value < graph.size(); ++value) {
    if (is_elementwise(value) && std::ranges::any_of(graph[value].operands, is_marked)) is_in[value] = true;
  }
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    if (!is_in[value] || !is_elementwise(value)) continue;
    for (const ValueId operand : graph[value].operands) is_in[operand] = true;
  }
  const Shape sizes = graph[products[0]].sizes;
  const auto others = std::stable_partition(products.begin(), products.end(),
                                            [&](ValueId each) { return is_in[each] && graph[each].sizes == sizes; });
  std::vector<ValueId> group(products.begin(), others);
  products.erase(products.begin(), others);
  return group;
}

/// Gives whether it has changed the graph.
bool chunk_matrices(Graph& graph, Matmul wish, const Targets& targets) {
  std::vector<int> uses = count_uses(graph);
  std::vector<ValueId> products;
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (uses[value] > 0 && node.is<op::Dot>() && node.sizes.size() == 2 && is_float(node.dtype) &&
        is_worth_chunking(node.sizes[0].hint(), depth_of(graph, node).hint(), node.sizes[1].hint(),
                          byte_size(node.dtype)))
      products.push_back(value);
  }
  if (!products.empty() && wish != Matmul::Library) {
    const EpilogueFinder epilogues(graph);
    std::erase_if(products, [&](ValueId product) {
      return epilogues.find(product).value_or(Epilogue()).is_totalled &&
             is_faster_with_epilogue(graph, product, epilogues, target_of(graph[product], targets));
    });
  }
  bool is_changed = false;
  while (!products.empty()) {
    const std::optional<Region> region = region_of(graph, uses, take_group(graph, uses, products));
    if (!region || region->exits.empty()) continue;
    const TargetInfo& target = target_of(graph[region->products[0]], targets);
    const std::array chunkers{Chunker(graph, *region, kRows, target), Chunker(graph, *region, kColumns, target)};
    const int better = chunkers[kColumns].accumulated_bytes() < chunkers[kRows].accumulated_bytes() ? kColumns : kRows;
    for (const int axis : {better, 1 - better}) {
      if (2 * chunkers[axis].accumulated_bytes() > graph[region->products[0]].hinted_bytes()) break;
      try {
        graph = chunkers[axis].run(products);
      } catch (const Unchunkable&) {
        continue;
      }
      uses = count_uses(graph);
      is_changed = true;
      break;
    }
  }
  return is_changed;
}

}  // namespace

bool is_worth_chunking(int64_t rows, int64_t depth, int64_t columns, int element_bytes) {
  return std::min(rows, columns) >= kMinChunks * kGrain && columns > kMinWidening * depth &&
         rows >= divide_up(kMinBytes, columns * element_bytes);
}

Graph& chunk_products(Graph& graph, Matmul wish, const Targets& targets) {
  std::optional<Graph> unbatched = with_batches_as_rows(graph);
  if (chunk_matrices(unbatched ? *unbatched : graph, wish, targets) && unbatched) graph = std::move(*unbatched);
  return graph;
}

}  // namespace fusile
