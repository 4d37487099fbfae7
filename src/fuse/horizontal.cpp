// Steps are taken in order. A kernel that could share a launch waits in a batch, while later steps overtake it, until
// one of them needs its result. A batch may wait for other batches, but never for itself, so no cycle can arise:
//
//   count_1, update_1, count_2, update_2, ...   becomes   {count_1, count_2, ...}, {update_1, update_2, ...}
#include "fuse/horizontal.h"

#include <algorithm>
#include <map>
#include <set>

#include "kernel/patterns/axis_order.h"
#include "kernel/patterns/gemv.h"

namespace fusile {
namespace {

/// These bound the search for a batch, and the code of one launch.
constexpr size_t kMaxWaiting = 32;
constexpr size_t kMaxPatterns = 8;
constexpr size_t kMaxPatternsOfPieces = 64;
constexpr size_t kMaxGemvPatterns = 3;
/// A kernel is small if it takes no longer than this many launches.
constexpr double kSmallLaunches = 3;
/// A reduction with longer rows may want several launches of its own.
constexpr int64_t kMaxRowLength = 1 << 18;
/// Waiting keeps temporaries alive. A batch may hold this many bytes of them, or this share of the inputs' bytes.
constexpr int64_t kMinHeldBytes = 1 << 20;
constexpr int64_t kHeldShare = 32;

/// Whether its schedule needs the launch to itself.
bool runs_alone(const Body& body) { return body.is_ordered() || body.totals_columns() || has_dot(body); }

/// Such as the write of one token to a cache. Its schedule is that of any elementwise kernel.
bool scatters_pointwise(const Body& body) {
  return body.scatters() && body.target->scatters_atomically && body.ordered_axes().empty() && !body.stores[0].combine;
}

bool is_small(const FusedStep& step) {
  return step.seconds <= kSmallLaunches * step.source->body.target->launch_seconds;
}

/// A reduction gains from a shared launch only if it cannot fill the device by itself.
bool is_small_reduction(const FusedStep& step) {
  const AxisOrder order = order_axes(step.source->body);
  return order.row_length.hint() <= kMaxRowLength && (is_small(step) || order.row_count == 1);
}

/// What decides which kernels a kernel may share a launch with.
struct Traits {
  Device device;
  StorageId whole = -1;  ///< the tensor that it writes a piece of
  std::string pattern;
  bool reduces = false;
  bool mixes_patterns = false;
  bool is_gemv = false;
  std::set<StorageId> temporaries = {};
};

struct Batch {
  Traits traits;  ///< of its first member, with the temporaries of all
  std::vector<int> steps = {};
  std::set<std::string> patterns = {};
  int64_t held_bytes = 0;
  std::set<int> waits_for = {};  ///< the batches, directly or not
};

class Batcher {
 public:
  Batcher(const Fusion& fusion, const BufferAssignment& assignment)
      : fusion_(fusion), assignment_(assignment), batch_of_(fusion.steps.size(), -1) {
    for (const FusedStep& step : fusion.steps) {
      for (const StorageId storage : written_by(step)) ++writers_[storage];
    }
    for (const Place& output : assignment.outputs) outputs_.insert(assignment.storages[output.storage].memory);
    int64_t input_bytes = 0;
    for (const Version& storage : assignment.storages) {
      if (storage.kind == Storage::Kind::Input && storage.next < 0) input_bytes += storage.hinted_bytes();
    }
    most_held_bytes_ = std::max(kMinHeldBytes, input_bytes / kHeldShare);
  }

  std::vector<std::vector<int>> run() && {
    for (int step = 0; step < fusion_.steps.size(); ++step) {
      if (step > 0 && fusion_.steps[step].segment != fusion_.steps[step - 1].segment) release_all();
      std::set<int> needed;
      for (const int before : fusion_.steps[step].predecessors) {
        const auto batch = waiting_.find(batch_of_[before]);
        if (batch == waiting_.end() || !needed.insert(batch->first).second) continue;
        needed.insert(batch->second.waits_for.begin(), batch->second.waits_for.end());
      }
      if (const std::optional<Traits> traits = traits_of(fusion_.steps[step])) {
        wait(step, *traits, needed);
      } else {
        for (const int batch : needed) release(batch);
        launches_.push_back({step});
      }
    }
    release_all();
    return std::move(launches_);
  }

 private:
  static std::set<StorageId> written_by(const FusedStep& step) {
    std::set<StorageId> written;
    for (size_t i = 0; i < step.buffers.size(); ++i) {
      if (step.source->body.buffers[i].written) written.insert(step.buffers[i].storage);
    }
    return written;
  }

  /// Nothing for a step that runs alone.
  std::optional<Traits> traits_of(const FusedStep& step) const {
    if (step.source == nullptr) return {};
    const auto& [group, body, pattern] = *step.source;
    if (find_gemv(body)) {
      const Traits traits{body.device, -1, to_text(body), true, false, true, temporaries_of(step)};
      return added_bytes({}, traits) <= most_held_bytes_ ? std::optional(traits) : std::nullopt;
    }
    if (runs_alone(body) && !(is_small(step) && scatters_pointwise(body))) return {};
    Traits traits{.device = body.device, .pattern = pattern ? pattern->key : to_text(body)};
    traits.reduces = body.has_reduction();
    if (traits.reduces && !is_small_reduction(step)) return {};
    if (!traits.reduces && !body.scatters()) traits.whole = tensor_in_pieces(step);
    if (traits.whole >= 0) return traits;
    const bool is_in_place =
        std::ranges::all_of(written_by(step), [&](StorageId storage) { return is_input(storage); });
    traits.mixes_patterns = !traits.reduces && (is_small(step) || is_in_place);
    traits.temporaries = temporaries_of(step);
    return added_bytes({}, traits) <= most_held_bytes_ ? std::optional(traits) : std::nullopt;
  }

  /// A storage that other steps write the rest of, or -1.
  StorageId tensor_in_pieces(const FusedStep& step) const {
    StorageId whole = -1;
    for (const StorageId storage : written_by(step)) {
      if (writers_.at(storage) > 1 && !is_input(storage)) whole = storage;
    }
    return whole;
  }

  std::set<StorageId> temporaries_of(const FusedStep& step) const {
    std::set<StorageId> temporaries;
    for (const Place& place : step.buffers) {
      const StorageId memory = assignment_.storages[place.storage].memory;
      if (!is_input(memory) && !outputs_.contains(memory)) temporaries.insert(memory);
    }
    return temporaries;
  }

  bool is_input(StorageId storage) const { return assignment_.storages[storage].kind == Storage::Kind::Input; }

  int64_t added_bytes(const Batch& batch, const Traits& traits) const {
    int64_t bytes = 0;
    for (const StorageId storage : traits.temporaries) {
      if (!batch.traits.temporaries.contains(storage)) bytes += assignment_.storages[storage].hinted_bytes();
    }
    return bytes;
  }

  bool suits(const Batch& batch, const Traits& traits) const {
    if (batch.traits.device != traits.device || batch.traits.whole != traits.whole) return false;
    if (batch.held_bytes + added_bytes(batch, traits) > most_held_bytes_) return false;
    if (batch.patterns.contains(traits.pattern)) return true;
    if (traits.is_gemv) return batch.traits.is_gemv && batch.patterns.size() < kMaxGemvPatterns;
    if (traits.whole >= 0) return batch.patterns.size() < kMaxPatternsOfPieces;
    return traits.mixes_patterns && !batch.traits.reduces && batch.patterns.size() < kMaxPatterns;
  }

  void wait(int step, const Traits& traits, const std::set<int>& needed) {
    auto found = std::ranges::find_if(
        waiting_, [&](const auto& entry) { return !needed.contains(entry.first) && suits(entry.second, traits); });
    if (found == waiting_.end()) {
      found = waiting_.emplace(step, Batch{traits}).first;
      found->second.traits.temporaries.clear();
    }
    auto& [id, batch] = *found;
    batch_of_[step] = id;
    batch.steps.push_back(step);
    batch.patterns.insert(traits.pattern);
    batch.held_bytes += added_bytes(batch, traits);
    batch.traits.temporaries.insert(traits.temporaries.begin(), traits.temporaries.end());
    for (auto& [other_id, other] : waiting_) {
      if (other_id != id && !other.waits_for.contains(id)) continue;
      for (const int before : needed) {
        if (waiting_.contains(before)) other.waits_for.insert(before);
      }
    }
    make_room();
  }

  /// Releases the oldest batches, but those of pieces last.
  void make_room() {
    const auto held_by_all = [&] {
      int64_t bytes = 0;
      for (const auto& [id, batch] : waiting_) bytes += batch.held_bytes;
      return bytes;
    };
    while (waiting_.size() > kMaxWaiting || held_by_all() > 2 * most_held_bytes_) {
      const auto has_pieces = [](const auto& entry) { return entry.second.traits.whole >= 0; };
      release(std::ranges::min_element(waiting_, {}, has_pieces)->first);
    }
  }

  void release_all() {
    while (!waiting_.empty()) release(waiting_.begin()->first);
  }

  void release(int id) {
    auto entry = waiting_.extract(id);
    if (entry.empty()) return;
    for (const int before : entry.mapped().waits_for) release(before);
    launches_.push_back(std::move(entry.mapped().steps));
    for (auto& [other_id, other] : waiting_) other.waits_for.erase(id);
  }

  const Fusion& fusion_;
  const BufferAssignment& assignment_;
  std::map<StorageId, int> writers_;
  std::set<StorageId> outputs_;
  int64_t most_held_bytes_ = 0;
  std::map<int, Batch> waiting_;  ///< by the first of its steps
  std::vector<int> batch_of_;
  std::vector<std::vector<int>> launches_;
};

}  // namespace

std::vector<std::vector<int>> fuse_horizontally(const Fusion& fusion, const BufferAssignment& assignment) {
  return Batcher(fusion, assignment).run();
}

}  // namespace fusile
