#include "autotune/products.h"

#include <cmath>

#include "support/hash.h"
#include "support/text.h"

namespace fusile::autotune {
namespace {

/// Of a core or two. It only ranks products among the other choices.
constexpr double kMultiplicationsPerSecond = 5e10;

}  // namespace

Graph choose_products(Graph graph, std::span<const RivalProducts> products, FusionPolicy& policy) {
  for (const auto& [generated, library, generated_by_default] : products) {
    const Node& call = graph[graph[library].operands[0]];
    std::string subject = call.as<op::Call>()->name;
    // The two factors and the result hold m * k, k * n and m * n elements.
    double squared_work = static_cast<double>(element_count(graph[library].sizes).hint());
    for (const ValueId operand : call.operands) {
      const Shape& sizes = graph[operand].sizes;
      if (sizes.size() < 2) continue;
      subject += text(" [", join(hinted(sizes)), ']');
      squared_work *= static_cast<double>(element_count(sizes).hint());
    }
    const auto identify = [&] { return FusionPolicy::Identity{fingerprint(subject + describe(call)), subject}; };
    const double impact = std::sqrt(squared_work) / kMultiplicationsPerSecond;
    if (!policy.should_fuse(FusionPolicy::Kind::Dot, generated_by_default, impact, identify))
      graph.nodes[generated] = graph[library];
  }
  return graph;
}

}  // namespace fusile::autotune
