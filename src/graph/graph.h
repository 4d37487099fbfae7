#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "graph/scalar.h"
#include "index/shape.h"

namespace fusile {

/// A node of a graph, and the one tensor that it yields.
using ValueId = int;

/// Defined in runtime/: the compiler only carries it from the front end to the program.
class LibraryCall;
class DotLibrary;
struct Graph;

/// The primitives. An index expression is in the node's own Role::Dim variables, `index_variables(Role::Dim, sizes)`.
namespace op {

/// The argument at `position`. Its strides count from its first element.
struct Input {
  int position;
  Shape strides;
  /// It holds the same on every call, as a frozen weight does. Or else the host sees to it that what was computed from
  /// it is computed again.
  bool is_invariant = false;
};

struct Constant {
  Scalar value;
};

/// int64 elements computed from their index and the symbolic sizes.
struct Iota {
  Expr value;
};

/// Elementwise, over operands of the node's sizes.
struct Apply {
  ScalarOp op;
};

/// `result[i] = operand[map(i)]`: any reshape, permutation, slice, flip or broadcast.
struct View {
  Shape map;
};

/// A View of operand 0 in which the index along `dims[k]` comes from operand k + 1, an int64 tensor of the node's
/// sizes. `map` holds 0 there. An index out of range is an error; with `wraps`, a negative one counts from the end.
struct Gather {
  Shape map;
  std::vector<int> dims;
  bool wraps;
};

/// The operands end to end. A pad is a Cat with constants.
struct Cat {
  int dim;
};

/// Combines along the sorted `dims`, which stay with size 1, in any order. Never on a 16-bit float.
struct Reduce {
  ScalarOp combine;  ///< Add, Mul, Min or Max; And or Or for bool
  std::vector<int> dims;
  /// What a generated Dot becomes: the operand is a Mul of two views, and a product need not be rounded before it is
  /// added.
  bool is_dot = false;
  /// A dot whose first factor has few rows, and whose second is the weight. Either may be computed: see gemv.h.
  bool is_gemv = false;
  bool allows_tf32 = false;  ///< as its Dot did
};

/// Running totals along `dim`, each including its own element. Never on a 16-bit float.
struct Scan {
  ScalarOp combine;
  int dim;
};

/// Operand 0 with the Updates that are operand 1 written into it.
struct Scatter {};

/// The elements of operand 0, each bound for the element of a tensor of `target_sizes` that `where` would gather it
/// from. Only a Scatter uses this node. Elements that meet are taken in row-major order on the CPU, and in any order on
/// a GPU, where `combine` needs elements of 4 or 8 bytes.
struct Updates {
  Gather where;
  Shape target_sizes;
  std::optional<ScalarOp> combine;  ///< with the old element; without it, that is replaced
};

/// Lays the operand out with `operand_strides`, and reads that memory as `layout`, in elements of the node's dtype.
struct Reinterpret {
  Shape operand_strides;
  Strided layout;
};

/// A matrix product or a convolution of floats: `alpha * product + beta * addend`, where the addend is an optional
/// third operand. Its sums may be made in any order, and at any higher precision.
///
/// Without a window, the operands are [batch..., m, k] and [batch..., k, n], and the addend is broadcast. With one they
/// are an image, [batch, channels, pixels...], and filters, [channels out, channels / groups, taps...], and the addend
/// has an element for each channel out.
struct Dot {
  /// Each list has an entry for each dimension of pixels.
  struct Window {
    Shape strides;
    Shape padding;
    Shape dilation;
    Expr groups = 1;
    /// If set, the convolution is transposed, and its result has so many more pixels.
    std::optional<Shape> output_padding = {};
  };
  std::optional<Window> window = {};
  double alpha = 1;
  double beta = 1;           ///< if 0, not even a NaN in the addend shows
  bool allows_tf32 = false;  ///< float32 factors may be rounded to 11 bits

  /// What computes it unless it is generated.
  struct Fallback {
    std::shared_ptr<const DotLibrary> library;
    std::vector<Shape> operand_strides;
    Shape strides;            ///< of the result
    std::string reason = {};  ///< for reports: why it is not generated
  };
  std::optional<Fallback> fallback = {};
};

/// A float32 reduction along the keys of scores that are never stored, such as `softmax(score(q . k)) @ v`. The first
/// operands are up to three pairs of queries [batch..., m, depth] and keys [batch..., n, depth]. Then come any values
/// [batch..., n, features]. Any others are [batch..., m, n].
///
/// Its region is elementwise, over scalars. It makes a score from its inputs: each pair's float32 product of a query
/// and a key, and then the further operands.
struct Attention {
  enum class Kind : uint8_t {
    Softmax,  ///< `softmax(scores) @ values`, one composite whose weights may be rounded to the values' dtype
    Largest,  ///< of each query's scores, as [batch..., m, 1]
    Total,    ///< of `exp(score - largest)`, likewise
    Plain,    ///< `scores @ values`, as in the backward. The scores have the values' dtype.
    Scores,   ///< [batch..., m, n], for Updates: the gradient of a bias, or in float64 that of a table of biases
  };
  static constexpr std::array<std::string_view, 5> kKindNames{"softmax", "largest", "total", "plain", "scores"};
  static constexpr int kMaxPairs = 3;

  Kind kind = Kind::Softmax;
  bool zeroes_masked_rows = false;  ///< a row of scores that are all -infinity gives zeros, and not NaN
  int pairs = 1;

  bool has_values() const { return kind == Kind::Softmax || kind == Kind::Plain; }
  /// How many operands are multiplied.
  int factors() const { return 2 * pairs + (has_values() ? 1 : 0); }
};

/// Its region, whose inputs are its operands: invariant inputs. So it need not run on every call. Its own dtype is
/// Opaque; Result nodes are the region's outputs.
struct Hoisted {};

/// An operator that the host runs. Its own dtype is Opaque; Result nodes are what it returns. A quantised product or
/// attention has a region of Dots, which computes its results from its operands, until a pass has chosen.
struct Call {
  std::string name;
  std::shared_ptr<const LibraryCall> callee;
  std::vector<Shape> operand_strides;  ///< as traced; empty for an opaque operand
  bool needs_exact_strides = false;    ///< otherwise their order is enough
  bool has_effects = false;            ///< never dropped, and kept in order with other such calls
  std::vector<Expr> sizes_read;        ///< the symbolic integers among its arguments
  std::vector<int> sizes_bound;        ///< ids of the data-dependent sizes that are known once it has run
  bool waits = false;                  ///< for work that another call began, so the later it runs the better
  bool fills_result = false;           ///< it is handed the memory for its one result
  std::string reason = {};             ///< for reports: why no kernel does this
  bool only_queues_work = false;       ///< it neither waits for its device nor works on the host
  bool draws_seeds = false;            ///< it fills its result, of any length, from the host's random generator
  bool prefers_region = false;         ///< that is faster, as a GEMV or as attention
  bool attends = false;                ///< the region spells attention out, so it is of use only as one kernel
};

/// One result of the Call or the Hoisted that is its operand. The program sees to it that the result has `strides`.
struct Result {
  int position;  ///< or `~k`: operand k, laid out with these `strides`, after the call has overwritten it
  Shape strides;
  bool may_alias = false;  ///< it may share memory with the call's operands
};

}  // namespace op

using Op =
    std::variant<op::Input, op::Constant, op::Iota, op::Apply, op::View, op::Gather, op::Cat, op::Reduce, op::Scan,
                 op::Scatter, op::Updates, op::Reinterpret, op::Dot, op::Attention, op::Hoisted, op::Call, op::Result>;

struct Node {
  Op op;
  DType dtype = DType::Opaque;
  Device device;
  Shape sizes;
  std::vector<ValueId> operands;
  /// The layout that eager gives this value, if it is the result of a user's operator. Only a preference.
  std::optional<Shape> eager_strides = {};
  /// Which of `Graph::origins` made it, or -1.
  int origin = -1;
  /// Graphs within the node. They are closed: all that they use of the graph around them is among its operands.
  std::vector<std::shared_ptr<const Graph>> regions = {};

  int64_t hinted_bytes() const { return element_count(sizes).hint() * byte_size(dtype); }
  template <class T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(op);
  }
  bool applies(ScalarOp wanted) const { return is<op::Apply>() && as<op::Apply>()->op == wanted; }
};

/// Whether each element depends on a whole row of the operand. Such a node is computed once, never at each use.
inline bool accumulates(const Node& node) {
  return node.is<op::Reduce>() || node.is<op::Scan>() || node.is<op::Attention>();
}

/// Whether it is made from its index alone, so that it lies nowhere in memory.
inline bool is_factory(const Node& node) { return node.is<op::Constant>() || node.is<op::Iota>(); }

/// What the caller sees, fixed before any pass runs.
struct GraphSignature {
  struct Output {
    ValueId value;
    /// Outputs with the same number share memory, and no others do. Unused if `input` is set.
    int storage;
    /// From the start of the storage, or from the first element of `input`.
    Strided layout;
    /// The Input node that this output is a view of.
    std::optional<ValueId> input = {};
  };
  /// When the program ends, the Input node `input` holds `value`.
  struct Mutation {
    ValueId input;
    ValueId value;
  };
  std::vector<Output> outputs;
  std::vector<Mutation> mutations;
  std::vector<RuntimeAssert> asserts;
  /// Values to show to the host, wherever one happens to be in memory. They change no plan.
  std::vector<ValueId> probes = {};
  /// The host's arguments, if there are more of them than Input nodes show.
  int input_count = 0;
};

/// One of the user's operators, for reports.
struct Origin {
  std::string name;
  int number = -1;  ///< the front end's, by which it knows where in the user's program that is
};

/// A functional program over tensors. Operands come before their users.
struct Graph {
  std::vector<Node> nodes;
  GraphSignature signature;
  std::vector<Origin> origins;

  const Node& operator[](ValueId value) const { return nodes[value]; }
  ValueId size() const { return static_cast<ValueId>(nodes.size()); }
};

/// A Hoisted node on its own, to be run before the rest of its graph whenever an invariant input is new.
struct HoistedGraph {
  std::shared_ptr<const Graph> region;
  std::vector<int> operands;  ///< the positions of the inputs that it takes
  int first_result;           ///< the position of the input that its first output is; the others follow
};

/// How many live users each value has, the signature and side effects included. A value with none never runs.
std::vector<int> count_uses(const Graph& graph);

/// The value under a View, or else the value itself.
ValueId base_of(const Graph& graph, ValueId value);

/// Whether attention may sum along an axis of this size: it is never empty, and typically more than 1.
inline bool has_several(const Expr& size) { return known_at_most(1, size) && size.hint() > 1; }
/// Of an Attention node: [batch..., queries, keys].
Shape score_sizes(const Graph& graph, const Node& attention);
/// Whether it is attention's Scores or a Copy of them, which exist only within the kernel of their Updates.
bool is_unstored_scores(const Graph& graph, ValueId value);

/// Calls `visit` on every expression of the node that bears on its value, and lets it rewrite them.
void for_each_expr(Node& node, const std::function<void(Expr&)>& visit);

/// The element of an operand that the node's element `index` reads. Not for a Reduce, Scan or Scatter. For a Cat it is
/// in range only within that piece, and for a Gather's source it holds 0 along the gathered dimensions.
Shape operand_index(const Graph& graph, const Node& node, int operand, const Shape& index);

/// A node without its operands, such as "bf16[8, s0] reduce add [1]". Nodes that compute alike read alike.
std::string describe(const Node& node);
/// Its outputs and mutations.
std::string to_text(const GraphSignature& signature);
std::string to_text(const Graph& graph);

}  // namespace fusile
