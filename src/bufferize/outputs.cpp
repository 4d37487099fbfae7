#include <algorithm>
#include <map>
#include <set>

#include "bufferize/placer.h"

namespace fusile {
namespace {

using Outputs = std::vector<const GraphSignature::Output*>;

Place promised(const Graph& graph, const GraphSignature::Output& output, StorageId storage) {
  return {storage, graph[output.value].dtype, graph[output.value].sizes, output.layout};
}

/// How far into their storage the outputs reach.
Expr bytes_reached(const Graph& graph, const Outputs& outputs) {
  Expr bytes = 0;
  for (const GraphSignature::Output* output : outputs) {
    const Node& node = graph[output->value];
    bytes = max(bytes, (output->layout.offset + span_of(node.sizes, output->layout.strides)) * byte_size(node.dtype));
  }
  return bytes;
}

/// The storage that already holds all these outputs as the signature wants them, if the caller may have it.
std::optional<StorageId> adoptable(Placer& placer, const Outputs& outputs) {
  std::optional<StorageId> storage;
  for (const GraphSignature::Output* output : outputs) {
    const std::optional<Place> place = placer.locate(output->value);
    if (!place || !same_elements(*place, output->layout) || storage.value_or(place->storage) != place->storage)
      return {};
    storage = place->storage;
  }
  if (!storage || placer.reaches_input(*storage)) return {};
  // A kernel had better compute just the part that is returned, and a small part should not keep the rest alive.
  const Storage& found = placer.assignment().storages[*storage];
  const int64_t bytes = found.hinted_bytes();
  const int64_t worthwhile = found.kind == Storage::Kind::Allocated ? bytes : bytes / 2;
  return bytes_reached(placer.graph(), outputs).hint() >= worthwhile ? storage : std::nullopt;
}

/// Marks the storage, and all that it may be a view of, as an output's. False if some of that already is another's.
bool claim(const BufferAssignment& assignment, StorageId storage, std::set<StorageId>& claimed) {
  // A result is numbered after what it views, so each is visited after all that lead to it.
  std::set<StorageId, std::greater<>> aliases{storage};
  for (const StorageId id : aliases)
    aliases.insert(assignment.storages[id].viewed.begin(), assignment.storages[id].viewed.end());
  if (std::ranges::any_of(aliases, [&](StorageId id) { return claimed.contains(id); })) return false;
  claimed.merge(aliases);
  return true;
}

StorageId storage_for(Placer& placer, const Outputs& outputs, std::set<StorageId>& adopted) {
  if (const auto storage = adoptable(placer, outputs); storage && claim(placer.assignment(), *storage, adopted)) {
    for (const GraphSignature::Output* output : outputs) placer.require(output->value);
    return *storage;
  }
  const Graph& graph = placer.graph();
  const Node& first = graph[outputs[0]->value];
  const Expr elements = ceil_div(bytes_reached(graph, outputs), byte_size(first.dtype));
  const StorageId storage = placer.add_storage({Storage::Kind::Allocated, first.dtype, first.device, elements});
  for (const GraphSignature::Output* output : outputs) placer.write(output->value, promised(graph, *output, storage));
  return storage;
}

}  // namespace

void place_outputs(Placer& placer) {
  const Graph& graph = placer.graph();
  std::map<int, Outputs> sharing;
  for (const GraphSignature::Output& output : graph.signature.outputs) {
    if (!output.input && graph[output.value].dtype != DType::Opaque) sharing[output.storage].push_back(&output);
  }
  std::map<int, StorageId> storages;
  std::set<StorageId> adopted;
  for (const auto& [number, outputs] : sharing) storages[number] = storage_for(placer, outputs, adopted);

  std::vector<Place>& places = placer.assignment().outputs;
  for (const GraphSignature::Output& output : graph.signature.outputs) {
    if (output.input) {
      places.push_back(promised(graph, output, placer.place_of(*output.input).storage));
    } else if (graph[output.value].dtype == DType::Opaque) {
      places.push_back(placer.place_of(output.value));
    } else {
      places.push_back(promised(graph, output, storages.at(output.storage)));
    }
  }
}

}  // namespace fusile
