#pragma once

#include "graph/graph.h"
#include "kernel/schedule/policy.h"
#include "kernel/target.h"

// The passes over graphs, in the order that they run. Each returns the graph that it has changed. None changes what the
// caller sees, but for the rounding that is noted.

namespace fusile {

/// Leaves one draw of seeds for each device, since each takes the host several microseconds.
Graph& merge_seeds(Graph& graph);

/// Folds an invariant scale and shift of each channel, which is what a batch norm is in inference, into the invariant
/// filters of the convolution before it. That rounds otherwise.
Graph& fold_batch_norms(Graph& graph);

/// What is to compute a Dot that has both a fallback and a good schedule.
enum class Matmul : uint8_t { Auto, Generated, Library };

/// Fewer multiply-adds than this take a library about as long as calling it does, and are not worth compiling.
constexpr int64_t kMinMultiplyAdds = 1 << 15;

/// Scatters the gradients of several attentions' scores one by one, and not their sum. That rounds otherwise.
Graph& split_table_gradients(Graph& graph, Matmul wish);

/// Makes Attention nodes of products, elementwise work, a softmax and what sums along its keys, however they are
/// spelled, unless something else needs a result for each score. So it does with a backward that computes the softmax
/// again, and with a library's attention. That rounds otherwise.
Graph& recognise_attention(Graph& graph, Matmul wish, const Targets& targets, FusionPolicy& policy);

/// For export alone: puts each Call's definition in its place, and takes each Dot's fallback if it can be generated at
/// all, however slowly.
Graph& avoid_libraries(Graph& graph);

/// Computes a product that is much larger than its factors, and all work on it, a chunk at a time, if only reductions,
/// gathers and further products read the outcome. A sum over several chunks rounds otherwise. It leaves a product whose
/// own kernel is to make those reductions. A batch of products with one weight counts as one product.
Graph& chunk_products(Graph& graph, Matmul wish, const Targets& targets);

/// Decides for each Dot between generating it and calling its library. One that is to be generated loses its fallback.
/// With `Auto` that follows from the target and the library's habits, and then from what `policy` has measured.
Graph& select_implementations(Graph& graph, Matmul wish, const Targets& targets, FusionPolicy& policy);

/// Pads or cuts a library's large matrix products, so that their rows have lengths that it is fast on.
Graph& pad_dots(Graph& graph, const Targets& targets);

/// Gives invariant filters the layout that the library would otherwise copy them into on every call.
Graph& pack_filters(Graph& graph);

/// Where a library would add a convolution's bias in a pass of its own, lets a kernel add it in passing.
Graph& split_biases(Graph& graph);

/// Has 2-d and 3-d convolutions take and give their images with the channels innermost, and has what is computed
/// between them follow. What the caller and other library calls see does not change, and kernels convert for them as
/// they store.
Graph& prefer_channels_last(Graph& graph);

/// Lays the operands of generated products out as their schedule reads them: invariant weights in panels, and images
/// with their padding and their channels innermost where packing them would be slow.
Graph& pack_weights(Graph& graph, const Targets& targets);

/// Moves what depends on invariant inputs alone, and is worth keeping, into the region of a Hoisted node.
Graph& hoist_constants(Graph& graph, const Targets& targets);

/// Turns each Dot into a call of its fallback or, if it has none, into a sum of products. Throws Error if neither can
/// be.
Graph& lower_dots(Graph& graph, const Targets& targets);

/// Takes the Hoisted node out, if there is one. Its results become inputs.
Graph& detach_hoisted(Graph& graph, std::optional<HoistedGraph>& hoisted);

// What the passes ask of a graph.

/// Whether the memory that `value` is computed from has its channels innermost, or will after `prefer_channels_last`.
bool is_likely_channels_last(const Graph& graph, ValueId value);

/// Whether `value` itself has, once that pass has run.
bool has_channels_innermost(const Graph& graph, ValueId value);

/// Whether a product of these sizes is large enough for `chunk_products`.
bool is_worth_chunking(int64_t rows, int64_t depth, int64_t columns, int element_bytes);

/// The node's target, with all the instructions that the node allows.
TargetInfo target_of(const Node& node, const Targets& targets);

/// Whether a plain reduction computes the Dot as fast as a blocked product would, since it is tiny or an outer product.
/// That fuses with more.
bool is_trivial_product(const Graph& graph, const Node& node, const TargetInfo& target);

/// Whether the node is a Dot that is to be generated, and has few enough rows.
bool becomes_gemv(const Graph& graph, const Node& node, const Targets& targets);

bool has_invariant_inputs(const Graph& graph);
/// By value: whether it is the same on every call, because it follows from invariant inputs and constants alone.
std::vector<bool> find_invariant(const Graph& graph);

}  // namespace fusile
