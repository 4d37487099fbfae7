// Attention nodes spare memory only if no product that they compute is needed elsewhere. So the matches that share a
// softmax, its *family*, are taken all together or not at all.

#include <algorithm>
#include <map>

#include "graph/dot.h"
#include "passes/attention_match.h"
#include "passes/passes.h"
#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

using Kind = op::Attention::Kind;
/// By root.
using Matches = std::map<ValueId, AttentionMatch>;

/// In multiply-adds for one query.
constexpr int64_t kTinyHead = 256;
/// Computing scores again takes a third longer than storing them, unless a mask skips some. So they are stored up to a
/// length of so many head sizes, which keeps memory linear. `_frontend/recompute_scores.py` has the same limits.
constexpr int64_t kShortInHeadSizes = 16;
constexpr int64_t kShortIfMasked = 7;
/// With narrower heads, the exponentials take much of the time.
constexpr int64_t kMinHeadSize = 64;

struct Context {
  Matmul wish;
  const Targets& targets;
  FusionPolicy& policy;
  /// If the graph is a Call's region, so that the alternative is the library's attention.
  const op::Call* call = nullptr;
};

/// The graph as it would be used, if each root read only what its Attention node does.
Graph rewired(Graph graph, const Matches& matches) {
  for (const auto& [root, match] : matches) {
    std::vector<ValueId> operands;
    if (graph[root].is<op::Scatter>()) {
      operands = graph[graph[root].operands[1]].operands;
      operands[0] = graph[root].operands[0];
    }
    for (const AttentionMatch::Operand& operand : match.operands) operands.push_back(operand.value);
    graph.nodes[root].operands = std::move(operands);
  }
  return graph;
}

/// The last elementwise steps after each softmax that something other than attention needs.
std::vector<ValueId> escaping_weights(const Graph& graph, std::span<const ScoreKind> kinds,
                                      std::span<const ValueId> powers) {
  std::vector<int> escapes = count_uses(graph);
  std::vector<ValueId> found;
  const std::vector<int> uses = escapes;
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    if (uses[value] == 0 || kinds[value] != ScoreKind::Weight) continue;
    const Node& node = graph[value];
    const auto is_rival = [&](ValueId used) {
      return kinds[used] == ScoreKind::Weight && powers[used] != powers[value];
    };
    if (std::ranges::any_of(node.operands, is_rival) || (node.is<op::View>() && escapes[value] > 0)) continue;
    if (escapes[value] > 0) found.push_back(value);
    for (const ValueId used : node.operands) --escapes[used];
  }
  return found;
}

/// The gradient of a bias for each score is stored, but the backward's two products need not be. That takes two more.
void match_stored_gradients(const Graph& graph, std::span<const ScoreKind> kinds, const std::set<ValueId>& stored,
                            const Context& context, Matches& matches) {
  for (const ValueId root : escaping_weights(rewired(graph, matches), kinds, find_powers(graph, kinds))) {
    std::optional<AttentionMatch> match = match_attention(graph, root, kinds, stored);
    if (!match || match->products.size() < 2) continue;
    const std::shared_ptr<const Target> target = context.targets(graph[root].device);
    const auto is_sibling = [&](const auto& entry) {
      return entry.second.products == match->products &&
             (context.wish == Matmul::Generated || target->info().rescored_dtypes.contains(entry.second.dtype));
    };
    if (std::ranges::any_of(matches, is_sibling)) matches.emplace(root, std::move(*match));
  }
}

/// Those that are needed, and that leave none of their products to be stored.
Matches find_matches(const Graph& graph, const Context& context) {
  const std::vector<ScoreKind> kinds = find_scores(graph);
  if (std::ranges::count(kinds, ScoreKind::Weight) == 0) return {};
  const std::vector<int> uses = count_uses(graph);
  for (std::set<ValueId> stored;;) {
    Matches matches;
    for (ValueId root = 0; root < graph.size(); ++root) {
      const Node& node = graph[root];
      if (uses[root] == 0 || !(node.is<op::Dot>() || node.is<op::Reduce>() || adds_many(graph, node, context.wish)))
        continue;
      if (auto match = match_attention(graph, root, kinds, stored)) matches.emplace(root, std::move(*match));
    }
    if (matches.empty()) return matches;
    match_stored_gradients(graph, kinds, stored, context, matches);
    const std::vector<int> uses_left = count_uses(rewired(graph, matches));
    std::erase_if(matches, [&](const auto& entry) { return uses_left[entry.first] == 0; });
    const size_t before = stored.size();
    for (const auto& [root, match] : matches) {
      std::ranges::copy_if(match.products, std::inserter(stored, stored.end()),
                           [&](ValueId product) { return uses_left[product] > 0; });
    }
    if (stored.size() == before) return matches;
  }
}

bool is_worth_generating(const Graph& graph, const std::vector<const AttentionMatch*>& family, const Context& context) {
  const auto count = [&](Kind kind) {
    return std::ranges::count_if(family, [&](const AttentionMatch* match) { return match->how.kind == kind; });
  };
  // The blocked product takes the largest of its own results.
  if (count(Kind::Largest) == std::ssize(family)) return false;
  if (context.wish == Matmul::Generated) return true;

  const AttentionMatch& widest =
      **std::ranges::max_element(family, {}, [](const AttentionMatch* match) { return match->features.hint(); });
  const Node& product = graph[widest.products[0]];
  const int64_t depth = depth_of(graph, product).hint();
  const int64_t features = std::max<int64_t>(widest.features.hint(), 1);
  const int64_t work = element_count(product.sizes).hint() * (depth + features);
  // A later call may be far longer than the example.
  if (known_less(element_count(product.sizes), divide_up(kMinMultiplyAdds, depth + features))) return false;

  const auto selects = [](const Node& node) { return node.applies(ScalarOp::Select); };
  const int64_t longest_stored =
      std::max(depth, kMinHeadSize) *
      (std::ranges::any_of(widest.region.nodes, selects) ? kShortIfMasked : kShortInHeadSizes);
  const std::shared_ptr<const Target> target = context.targets(product.device);
  const DType dtype = widest.dtype;
  const bool is_long = target->info().rescored_dtypes.contains(dtype) ||
                       !known_at_most(min(product.sizes.end()[-2], product.sizes.back()), longest_stored);
  // Separate products vectorise across tiny heads.
  const bool is_one_pass = count(Kind::Softmax) == 1 && count(Kind::Plain) == 0;
  const bool is_tiny = known_less(widest.scores.back(), divide_up(kTinyHead, depth + features));
  const bool beats_products = is_one_pass ? !is_tiny : is_long;
  const bool is_faster = std::max(depth, features) <= target->info().max_head_size &&
                         target->info().attention_dtypes.contains(dtype) &&
                         (context.call != nullptr ? context.call->prefers_region : beats_products);
  const double seconds = static_cast<double>(work) / target->info().multiply_adds_per_second(dtype);
  return context.policy.should_fuse(FusionPolicy::Kind::Dot, is_faster, seconds, [&] {
    const std::string subject =
        text("attention ", dtype, '[', join(hinted(widest.scores)), "] of ", depth, " and ", features);
    return FusionPolicy::Identity{fingerprint(text(subject, widest.region, family.size())), subject};
  });
}

bool has_live_dot(const Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  for (ValueId value = 0; value < graph.size(); ++value) {
    if (uses[value] > 0 && graph[value].is<op::Dot>()) return true;
  }
  return false;
}

std::optional<size_t> output_for(const Graph& region, const op::Result& result) {
  const std::vector<GraphSignature::Output>& outputs = region.signature.outputs;
  const auto found = std::ranges::find(outputs, result.position, &GraphSignature::Output::storage);
  return found == outputs.end() ? std::nullopt : std::optional<size_t>(found - outputs.begin());
}

/// The calls that are asked for a result that their region lacks, such as the state of a generator.
std::set<ValueId> irreplaceable_calls(const Graph& graph, std::span<const int> uses) {
  std::set<ValueId> calls;
  for (ValueId value = 0; value < graph.size(); ++value) {
    const auto* result = graph[value].as<op::Result>();
    if (result == nullptr || uses[value] == 0) continue;
    const Node& call = graph[graph[value].operands[0]];
    if (!call.regions.empty() && !output_for(*call.regions[0], *result)) calls.insert(graph[value].operands[0]);
  }
  return calls;
}

Graph& recognise(Graph& graph, const Context& context) {
  Matches matches = find_matches(graph, context);
  std::map<ValueId, std::vector<const AttentionMatch*>> families;
  for (const auto& [root, match] : matches) families[match.products[0]].push_back(&match);
  std::erase_if(families, [&](const auto& entry) { return !is_worth_generating(graph, entry.second, context); });
  std::erase_if(matches, [&](const auto& entry) { return !families.contains(entry.second.products[0]); });

  std::map<ValueId, Graph> regions;
  const std::vector<int> uses = count_uses(graph);
  const std::set<ValueId> irreplaceable = irreplaceable_calls(graph, uses);
  for (ValueId value = 0; value < graph.size(); ++value) {
    const auto* call = graph[value].as<op::Call>();
    if (uses[value] == 0 || call == nullptr || !call->attends || irreplaceable.contains(value)) continue;
    Graph region = *graph[value].regions[0];
    if (!has_live_dot(recognise(region, {context.wish, context.targets, context.policy, call})))
      regions[value] = std::move(region);
  }
  if (matches.empty() && regions.empty()) return graph;

  std::map<ValueId, std::vector<ValueId>> results;
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
           if (matches.contains(value)) return build_attention(out, node, matches.at(value));
           if (regions.contains(value)) results[value] = out.inline_region(regions.at(value), graph[value]);
           if (!node.is<op::Result>() || uses[value] == 0 || !results.contains(graph[value].operands[0])) return {};
           const ValueId call = graph[value].operands[0];
           return results.at(call).at(output_for(regions.at(call), *node.as<op::Result>()).value());
         });
}

}  // namespace

Graph& recognise_attention(Graph& graph, Matmul wish, const Targets& targets, FusionPolicy& policy) {
  if (wish == Matmul::Library) return graph;
  split_joined_scores(graph, wish == Matmul::Generated ? 1 : kShortIfMasked * kMinHeadSize);
  return recognise(graph, {wish, targets, policy});
}

}  // namespace fusile
