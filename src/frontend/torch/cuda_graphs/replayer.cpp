#include "frontend/torch/cuda_graphs/replayer.h"

#include "frontend/torch/cuda_graphs/obstacles.h"
#include "support/text.h"

namespace fusile::torch {
namespace {

constexpr size_t kMostShapes = 8;
// For one shape. Each recording has its own temporaries, so few are kept, and making them must not go on for ever.
constexpr size_t kMostKept = 3;
constexpr int kMostMade = 16;
constexpr int64_t kMostCopiedBytes = 64 << 20;
constexpr int kMovesBeforeCopying = 2;

}  // namespace

Replayer::Replayer(const CompiledProgram& program, Signature signature, Device device, bool is_backward)
    : program_(program),
      signature_(std::move(signature)),
      device_(device),
      is_backward_(is_backward),
      pinned_(pinned_inputs(*program.graph)) {}

std::optional<std::vector<nb::object>> Replayer::replay(const std::vector<nb::object>& arguments,
                                                        std::span<const Handle> inputs, std::vector<int64_t>& sizes) {
  const nb::object stream = current_stream_(python_device_);
  if (stream.is_none()) return {};
  std::vector<RawTensor> tensors(arguments.size());
  std::vector<Handle> opaque_tensors;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!program_.plan.reads(i)) continue;
    const bool is_opaque = signature_.inputs[i] != Kind::Tensor;
    tensors[i] = (is_opaque ? opaque_tensors.emplace_back(tensor_from_python(arguments[i])) : inputs[i]).get();
  }
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    const nb::gil_scoped_release without_gil;
    lock.lock();
  }
  const Recording* recording = find_recording(arguments, tensors, sizes, nb::cast<uintptr_t>(stream));
  return recording != nullptr ? std::optional(recording->replay(arguments, tensors, inputs, sizes)) : std::nullopt;
}

const Recording* Replayer::find_recording(const std::vector<nb::object>& arguments, std::span<const RawTensor> tensors,
                                          const std::vector<int64_t>& sizes, uintptr_t stream) {
  if (histories_.size() == kMostShapes && !histories_.contains(sizes))
    return decline(text("it has met more than ", kMostShapes, " shapes"));
  Key key;
  for (RawTensor tensor : tensors)
    key.push_back(tensor == nullptr ? 0 : reinterpret_cast<uintptr_t>(query<void*>(abi().const_data, tensor)));
  History& history = histories_[sizes];
  if (history.threads.empty()) history = {key, std::vector<int>(key.size())};
  const std::vector<size_t> copied = inputs_to_copy(history, key, arguments);
  for (const size_t position : copied) key[position] = 0;
  key.insert(key.end(), {stream, nb::cast<bool>(is_inference_mode_())});
  for (const auto& [recorded, recording] : history.recordings) {
    if (recorded == key && recording.claim()) return &recording;
  }

  // Libraries make their handles and plans for each thread, which they cannot do during a capture.
  if (history.threads.insert(std::this_thread::get_id()).second || std::ranges::count(history.seen, key) == 0) {
    history.seen.push_back(key);
    if (history.seen.size() > kMostKept) history.seen.pop_front();
    return nullptr;
  }
  int64_t copied_bytes = 0;
  for (const size_t position : copied) {
    const Footprint tensor = footprint_of(tensors[position]);
    copied_bytes += elements_spanned(tensor) * tensor.element_bytes;
  }
  if (copied_bytes > kMostCopiedBytes)
    return decline(text("more than ", kMostCopiedBytes >> 20, " MiB of its inputs keep moving"));
  if (history.made == kMostMade) return decline("it has been recorded too often");
  if (history.recordings.size() == kMostKept) {
    const auto outdated =
        std::ranges::find_if(history.recordings, [&](const auto& entry) { return entry.first != key; });
    if (outdated == history.recordings.end())
      return decline(text("the results of ", kMostKept, " replays are still in use"));
    history.recordings.erase(outdated);
  }
  ++history.made;
  return &history.recordings.emplace_back(key, Recording(program_, signature_, device_, arguments, copied, sizes))
              .second;
}

std::vector<size_t> Replayer::inputs_to_copy(History& history, const Key& addresses,
                                             std::span<const nb::object> arguments) const {
  std::vector<size_t> copied;
  for (size_t i = 0; i < addresses.size(); ++i) {
    const bool has_moved = std::exchange(history.addresses[i], addresses[i]) != addresses[i];
    if (has_moved && history.moves[i] < kMovesBeforeCopying && !pinned_.contains(i)) ++history.moves[i];
    if (history.moves[i] < kMovesBeforeCopying) continue;
    // What a replayed forward pass saves comes back to its address each time.
    if (!is_backward_ || !nb::cast<bool>(pytorch_helper("capture", "is_lent")(arguments[i]))) copied.push_back(i);
  }
  return copied;
}

const Recording* Replayer::decline(const std::string& reason) {
  const nb::object log = nb::module_::import_("logging").attr("getLogger")("fusile");
  if (told_.insert(reason).second)
    log.attr("warning")("a call is not replayed as a CUDA graph, since %s", reason.c_str());
  return nullptr;
}

}  // namespace fusile::torch
