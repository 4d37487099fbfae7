#include "runtime/gpu/streams.h"

#include <mutex>

#include "runtime/gpu/library.h"

namespace fusile::gpu {
namespace {

constexpr int kNotReady = 600;
constexpr unsigned kNonBlocking = 1;
constexpr unsigned kWithoutTiming = 2;
/// CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, under which other threads may go on allocating memory.
constexpr int kThreadLocalCapture = 1;

struct StreamDriver {
  Library library{{"libcuda.so.1"}, "It comes with the NVIDIA driver."};
  int (*wait_for_context)() = library["cuCtxSynchronize"];
  int (*unload_module)(void* module) = library["cuModuleUnload"];
  int (*create_stream)(void** stream, unsigned flags) = library["cuStreamCreate"];
  int (*destroy_stream)(void* stream) = library["cuStreamDestroy_v2"];
  int (*get_id)(void* stream, uint64_t* id) = library["cuStreamGetId"];
  int (*hold_back)(void* stream, void* event, unsigned flags) = library["cuStreamWaitEvent"];
  int (*create_event)(void** event, unsigned flags) = library["cuEventCreate"];
  int (*destroy_event)(void* event) = library["cuEventDestroy_v2"];
  int (*record_event)(void* event, void* stream) = library["cuEventRecord"];
  int (*query_event)(void* event) = library["cuEventQuery"];
  int (*begin_capture)(void* stream, int mode) = library["cuStreamBeginCapture_v2"];
  int (*end_capture)(void* stream, void** graph) = library["cuStreamEndCapture"];
  int (*destroy_graph)(void* graph) = library["cuGraphDestroy"];
  int (*instantiate)(void** executable, void* graph, uint64_t flags) = library["cuGraphInstantiateWithFlags"];
  int (*destroy_executable)(void* executable) = library["cuGraphExecDestroy"];
  int (*launch)(void* executable, void* stream) = library["cuGraphLaunch"];
};

const StreamDriver& streams() {
  static const StreamDriver functions;
  return functions;
}

std::mutex capture_mutex;

using Scoped = std::unique_ptr<void, int (*)(void*)>;

Scoped capture(const std::function<void(void*)>& queue) {
  void* stream = nullptr;
  check(streams().create_stream(&stream, kNonBlocking), "making a stream");
  const Scoped owner(stream, streams().destroy_stream);
  const std::lock_guard lock(capture_mutex);
  check(streams().begin_capture(stream, kThreadLocalCapture), "recording a CUDA graph");
  void* graph = nullptr;
  try {
    queue(stream);
  } catch (...) {
    if (streams().end_capture(stream, &graph) == 0) streams().destroy_graph(graph);
    throw;
  }
  check(streams().end_capture(stream, &graph), "recording a CUDA graph");
  return {graph, streams().destroy_graph};
}

}  // namespace

std::shared_ptr<void> owned(std::shared_ptr<const Context> context, void* object, std::function<void(void*)> release) {
  return {object, [context = std::move(context), release = std::move(release)](void* own) {
            try {
              const CurrentContext current(*context);
              release(own);
            } catch (const Error&) {
              return;  // a device that has failed says so to whoever uses it next
            }
          }};
}

uint64_t stream_id(void* stream) {
  uint64_t id = 0;
  check(streams().get_id(stream, &id), "querying a stream");
  return id;
}

void wait_for_device() {
  const std::lock_guard lock(capture_mutex);
  check(streams().wait_for_context(), "waiting for the device");
}

void unload_after_waiting(void* module) {
  wait_for_device();
  streams().unload_module(module);
}

Event::Event(std::shared_ptr<const Context> context, void* stream) {
  void* event = nullptr;
  check(streams().create_event(&event, kWithoutTiming), "making an event");
  handle_ = owned(std::move(context), event, streams().destroy_event);
  check(streams().record_event(event, stream), "recording an event");
}

bool Event::has_passed() const {
  const int status = streams().query_event(handle_.get());
  if (status != kNotReady) check(status, "running an earlier call");
  return status == 0;
}

void Event::hold_back(void* stream) const { check(streams().hold_back(stream, handle_.get(), 0), "ordering streams"); }

Recording::Recording(std::shared_ptr<const Context> context, const std::function<void(void*)>& queue) {
  void* executable = nullptr;
  check(streams().instantiate(&executable, capture(queue).get(), 0), "preparing a CUDA graph");
  // The driver keeps one that is still running until it ends.
  handle_ = owned(std::move(context), executable, streams().destroy_executable);
}

void Recording::launch(void* stream) const { check(streams().launch(handle_.get(), stream), "launching a CUDA graph"); }

}  // namespace fusile::gpu
