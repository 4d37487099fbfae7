#include "kernel/schedule/min_cut.h"

#include <algorithm>
#include <map>

namespace fusile {

// Edmonds and Karp's maximum flow. Vertex v is entered at 2v and left at 2v + 1, and its weight joins the two.
std::vector<int> min_cut(std::span<const int> weights, std::span<const std::pair<int, int>> edges,
                         std::span<const int> sources, std::span<const int> sinks) {
  const int count = static_cast<int>(weights.size());
  const int source = 2 * count;
  const int sink = source + 1;
  std::vector<std::map<int, int>> room(sink + 1);
  for (int vertex = 0; vertex < count; ++vertex) {
    const int entrance = 2 * vertex;
    room[entrance][entrance + 1] = weights[vertex];
  }
  for (const auto& [from, to] : edges) room[2 * from + 1][2 * to] = kUncuttable;
  for (const int vertex : sources) room[source][2 * vertex] = kUncuttable;
  for (const int vertex : sinks) room[2 * vertex + 1][sink] = kUncuttable;

  std::vector<int> came_from;
  const auto reaches_sink = [&] {
    came_from.assign(room.size(), -1);
    std::vector<int> queue{came_from[source] = source};
    for (size_t i = 0; i < queue.size(); ++i) {
      for (const auto& [next, left] : room[queue[i]]) {
        if (left == 0 || came_from[next] >= 0) continue;
        came_from[next] = queue[i];
        queue.push_back(next);
      }
    }
    return came_from[sink] >= 0;
  };
  while (reaches_sink()) {
    int flow = kUncuttable;
    for (int at = sink; at != source; at = came_from[at]) flow = std::min(flow, room[came_from[at]][at]);
    for (int at = sink; at != source; at = came_from[at]) {
      room[came_from[at]][at] -= flow;
      room[at][came_from[at]] += flow;
    }
  }
  std::vector<int> cut;
  for (int entrance = 0; entrance < source; entrance += 2) {
    if (came_from[entrance] >= 0 && came_from[entrance + 1] < 0) cut.push_back(entrance / 2);
  }
  return cut;
}

}  // namespace fusile
