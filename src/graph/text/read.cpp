#include <algorithm>
#include <set>

#include "graph/text/scanner.h"
#include "graph/text/text_form.h"
#include "graph/text/verify.h"
#include "support/error.h"
#include "support/floating_point.h"

namespace fusile {
namespace {

constexpr int kMaxRank = 64;
/// Of the numbers of inputs, results, sizes, storages and devices.
constexpr int kMaxNumber = 1 << 20;

class Reader {
 public:
  Reader(Scanner& scanner, const std::map<int, int64_t>& examples) : in_(scanner), examples_(examples) {}

  Graph read() && {
    in_.start_line();
    in_.expect("fusile-graph");
    if (const int64_t version = in_.integer(); version < 1 || version > kTextVersion) {
      throw Error(text("version ", version, version > kTextVersion ? " is from a newer Fusile" : " does not exist",
                       "; this one reads versions 1 to ", kTextVersion));
    }
    while (next_line()) read_statement();
    const auto has_effects = [](const Node& node) { return node.is<op::Call>() && node.as<op::Call>()->has_effects; };
    require(!graph_.signature.outputs.empty() || !graph_.signature.mutations.empty() ||
                std::ranges::any_of(graph_.nodes, has_effects),
            "the graph has no 'output' and no 'update', so it would do nothing");
    return std::move(graph_);
  }

 private:
  bool next_line() {
    if (!in_.at_end_of_line()) in_.fail("the end of the line");
    return in_.start_line();
  }

  /// What follows a '{'. It numbers its values and inputs for itself.
  std::shared_ptr<const Graph> read_region(const Node& owner) {
    require(depth_ == 0 || (depth_ == 1 && owner.is<op::Attention>()), "a region cannot hold another");
    Reader inner(in_, examples_);
    inner.depth_ = depth_ + 1;
    while (next_line()) {
      if (in_.accept("}")) return std::make_shared<const Graph>(std::move(inner.graph_));
      inner.read_statement();
    }
    in_.fail("'}'");
  }

  void read_statement() {
    if (in_.accept("%")) return read_node();
    if (in_.accept("size")) return read_size();
    if (in_.accept("operator")) return graph_.origins.push_back({in_.string()});
    if (in_.accept("output")) return read_output();
    if (in_.accept("update")) return read_update();
    if (!in_.accept("require")) in_.fail("a value, 'size', 'operator', 'output', 'update' or 'require'");
    const Expr violation = in_.expression();
    in_.expect("<=");
    in_.expect("0");
    graph_.signature.asserts.push_back({violation, in_.string()});
  }

  void read_size() {
    const std::string_view name = in_.word();
    if (!name.starts_with('s') || name.size() < 2 || name.size() > 7 ||
        name.find_first_not_of("0123456789", 1) != name.npos)
      in_.fail("a name from s0 to s999999");
    const int id = std::stoi(std::string(name.substr(1)));
    if (in_.sizes.contains(id)) in_.fail("a size that has not been declared yet");
    in_.expect("in");
    const std::vector<int64_t> ends = in_.list<int64_t>(2, [&] { return in_.integer(); });
    if (ends.size() != 2) in_.fail("the least and the greatest value");
    in_.expect("like");
    const int64_t written = in_.integer();
    const int64_t example = examples_.contains(id) ? examples_.at(id) : written;
    if (example < ends[0] || example > ends[1])
      throw Error(text(name, " is ", example, ", which is outside its range"));
    in_.sizes[id] = Expr::size(id, {ends[0], ends[1]}, example);
  }

  void read_node() {
    const int64_t name = in_.integer();
    if (values_.contains(name)) in_.fail("a number that no other value has");
    in_.expect("=");
    Node node{.origin = static_cast<int>(graph_.origins.size()) - 1};
    if (!in_.accept("cpu")) {
      if (!in_.accept("cuda")) in_.fail("'cpu' or 'cuda:N'");
      in_.expect(":");
      node.device = {Device::Kind::Cuda, in_.natural(kMaxNumber)};
    }
    node.dtype = named(DType::Opaque, "a type, such as f32", [](DType dtype) { return to_text(dtype); });
    node.sizes = shape();
    node.op = read_op(node);
    while (in_.accept("%")) node.operands.push_back(known_value());
    if (in_.accept("prefer")) node.eager_strides = shape();
    while (in_.accept("{")) node.regions.push_back(read_region(node));
    if (!in_.at_end_of_line()) in_.fail("an operand, 'prefer' or the end of the line");

    in_.blame_statement();
    verify(graph_, node);
    require(!node.is<op::Scatter>() || node.operands[1] == graph_.size() - 1,
            "a scatter must come right after its updates");
    if (node.is<op::Input>() && !positions_.insert(node.as<op::Input>()->position).second)
      throw Error("another input has that position");
    add_copies(node);
    values_[name] = graph_.size();
    graph_.nodes.push_back(std::move(node));
  }

  /// As GraphBuilder does. Fusion can store a copy, which it needs to do between views, and before an overwriting.
  void add_copies(Node& node) {
    for (ValueId& operand : node.operands) {
      const Node source = graph_[operand];
      const bool is_copy = source.applies(ScalarOp::Copy);
      if (node.is<op::Updates>() ? is_copy : !node.is<op::View>() || !source.is<op::View>()) continue;
      graph_.nodes.push_back(
          {op::Apply{ScalarOp::Copy}, source.dtype, source.device, source.sizes, {operand}, {}, node.origin});
      operand = graph_.size() - 1;
    }
  }

  Op read_op(const Node& node) {
    if (in_.accept("input")) return op::Input{in_.natural(kMaxNumber), after("strides"), in_.accept("invariant")};
    if (in_.accept("constant")) return read_constant(node.dtype);
    if (in_.accept("iota")) return op::Iota{in_.expression(node.sizes)};
    if (in_.accept("view")) return op::View{shape(node.sizes)};
    if (in_.accept("gather")) return read_gather(node);
    if (in_.accept("cat")) return op::Cat{in_.natural(kMaxRank)};
    if (in_.accept("reduce")) return op::Reduce{scalar_op(), numbers(kMaxRank)};
    if (in_.accept("contract")) return op::Reduce{scalar_op(), numbers(kMaxRank), true, false, in_.accept("tf32")};
    if (in_.accept("gemv")) return op::Reduce{scalar_op(), numbers(kMaxRank), true, true};
    if (in_.accept("scan")) return op::Scan{scalar_op(), in_.natural(kMaxRank)};
    if (in_.accept("scatter")) return op::Scatter{};
    if (in_.accept("updates")) {
      const ScalarOp combine = scalar_op();
      const Shape target_sizes = shape();
      in_.expect("at");
      return op::Updates{read_gather(node), target_sizes,
                         combine == ScalarOp::Copy ? std::nullopt : std::optional(combine)};
    }
    if (in_.accept("reinterpret")) return op::Reinterpret{shape(), layout("as")};
    if (in_.accept("dot")) return read_dot();
    if (in_.accept("attention")) return read_attention();
    if (in_.accept("hoisted")) return op::Hoisted{};
    if (in_.accept("call")) return read_call();
    if (!in_.accept("result")) return op::Apply{scalar_op()};
    const int position = in_.accept("-") ? -in_.natural(kMaxNumber) : in_.natural(kMaxNumber);
    return op::Result{position, after("strides"), in_.accept("aliases")};
  }

  op::Constant read_constant(DType dtype) {
    if (dtype == DType::Opaque) in_.fail("a constant of a type that is not opaque");
    if (is_float(dtype)) return {convert(in_.real(), dtype)};
    const Scalar value = in_.integer();
    if (convert(value, dtype) != value) in_.fail(text("a number that ", dtype, " can hold"));
    return {value};
  }

  op::Gather read_gather(const Node& node) {
    op::Gather how{shape(node.sizes), {}, in_.accept("wrapping")};
    if (!how.wraps) in_.expect("along");
    how.dims = numbers(kMaxRank);
    return how;
  }

  op::Attention read_attention() {
    const auto& names = op::Attention::kKindNames;
    const auto* const name = std::ranges::find_if(names, [&](std::string_view each) { return in_.accept(each); });
    if (name == names.end()) in_.fail("'softmax', 'largest', 'total' or 'plain'");
    const bool zeroes = in_.accept("zeroing");
    const int pairs = in_.accept("twice") ? 2 : in_.accept("thrice") ? 3 : 1;
    return {static_cast<op::Attention::Kind>(name - names.begin()), zeroes, pairs};
  }

  op::Dot read_dot() {
    op::Dot dot;
    if (in_.accept("window")) {
      dot.window = {shape(), after("padding"), after("dilation")};
      in_.expect("groups");
      dot.window->groups = in_.expression();
      if (in_.accept("transposed")) dot.window->output_padding = shape();
    }
    if (in_.accept("alpha")) dot.alpha = in_.real();
    if (in_.accept("beta")) dot.beta = in_.real();
    dot.allows_tf32 = in_.accept("tf32");
    return dot;
  }

  op::Call read_call() {
    op::Call call{.name = in_.string()};
    while (in_.accept("strides")) call.operand_strides.push_back(shape());
    if (in_.accept("reads")) call.sizes_read = in_.list<Expr>(kMaxNumber, [&] { return in_.expression(); });
    if (in_.accept("binds")) call.sizes_bound = numbers(kMaxNumber);
    call.needs_exact_strides = in_.accept("exact");
    call.has_effects = in_.accept("effects");
    call.waits = in_.accept("waits");
    call.fills_result = in_.accept("fills");
    return call;
  }

  void read_output() {
    GraphSignature::Output output{.value = value(), .storage = 0};
    in_.expect("in");
    if (in_.accept("storage")) {
      output.storage = in_.natural(kMaxNumber);
    } else {
      output.input = value();
    }
    output.layout = layout("strides");
    in_.blame_statement();
    verify(graph_, output);
    graph_.signature.outputs.push_back(std::move(output));
  }

  void read_update() {
    GraphSignature::Mutation mutation{value(), 0};
    in_.expect("with");
    mutation.value = value();
    in_.blame_statement();
    verify(graph_, mutation);
    if (!updated_.insert(mutation.input).second) throw Error("that input is updated twice");
    graph_.signature.mutations.push_back(mutation);
  }

  ValueId value() {
    in_.expect("%");
    return known_value();
  }

  ValueId known_value() {
    const auto found = values_.find(in_.integer());
    if (found == values_.end()) in_.fail("the number of an earlier value");
    return found->second;
  }

  /// The enumerator, up to `last`, that the next word names.
  template <class Enum>
  Enum named(Enum last, const char* expected, const auto& name_of) {
    const std::string_view word = in_.word();
    for (int number = 0; number <= static_cast<int>(last); ++number) {
      if (name_of(static_cast<Enum>(number)) == word) return static_cast<Enum>(number);
    }
    in_.fail(expected);
  }

  ScalarOp scalar_op() {
    return named(kLastScalarOp, "an operation", [](ScalarOp op) { return info(op).name; });
  }
  std::vector<int> numbers(int most) {
    return in_.list<int>(most, [&] { return in_.natural(most); });
  }
  Shape shape(const Shape& dims = {}) {
    return in_.list<Expr>(kMaxRank, [&] { return in_.expression(dims); });
  }

  Shape after(std::string_view word) {
    in_.expect(word);
    return shape();
  }

  Strided layout(std::string_view word) {
    Strided result{after(word)};
    in_.expect("at");
    result.offset = in_.expression();
    return result;
  }

  Scanner& in_;
  const std::map<int, int64_t>& examples_;
  int depth_ = 0;  ///< in regions
  Graph graph_;
  std::map<int64_t, ValueId> values_;
  std::set<int> positions_;
  std::set<ValueId> updated_;
};

}  // namespace

Graph read_graph(std::string_view source, std::string_view name, const std::map<int, int64_t>& examples) {
  if (source.size() > kMaxTextBytes)
    throw Error(text(name, ":1:1: the text is larger than ", kMaxTextBytes >> 20, " MiB"));
  // Its first comment would swallow such a text.
  if (source.find('\n') == std::string_view::npos && std::ranges::count(source, '\r') > 1)
    throw Error(text(name, ":1:1: lines must end in LF or CRLF"));
  const DefaultFloatingPoint mode;
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  Scanner scanner(source.substr(source.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
  try {
    return Reader(scanner, examples).read();
  } catch (const Error& error) {
    throw Error(text(name, ':', scanner.position(), ": ", error.what()));
  }
}

}  // namespace fusile
