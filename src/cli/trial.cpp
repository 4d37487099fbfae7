#include "cli/trial.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iomanip>
#include <sstream>

#include "support/error.h"
#include "support/hash.h"

namespace fusile::cli {
namespace {

int64_t bytes_of(const Node& argument) {
  if (argument.dtype == DType::Opaque) return 0;
  return span_of(argument.sizes, argument.as<op::Input>()->strides).hint() * byte_size(argument.dtype);
}

}  // namespace

std::vector<std::byte> made_up(DType dtype, int64_t bytes, uint64_t seed) {
  std::vector<std::byte> memory(bytes);
  for (int64_t at = 0; at < bytes; at += byte_size(dtype)) {
    const uint64_t random = mix(mix(seed, at), 0);
    const uint64_t bits = is_float(dtype) ? to_bits(convert(static_cast<double>(random % 256) / 128 - 1, dtype), dtype)
                          : dtype == DType::Bool ? random % 2
                                                 : 1;
    std::memcpy(&memory[at], &bits, byte_size(dtype));
  }
  return memory;
}

std::string summary_of(const void* data, const Geometry& geometry) {
  constexpr int64_t kShown = 6;
  const auto [dtype, sizes, strides] = geometry;
  const int64_t count = dtype == DType::Opaque ? 0 : element_count({sizes.begin(), sizes.end()}).hint();
  std::ostringstream line;
  line << text(dtype, '[', join(sizes), "] = [");
  double sum = 0;
  for (int64_t position = 0; position < count; ++position) {
    int64_t offset = 0;
    for (int64_t dim = std::ssize(sizes) - 1, rest = position; dim >= 0; rest /= sizes[dim--])
      offset += rest % sizes[dim] * strides[dim];
    uint64_t bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(data) + offset * byte_size(dtype), byte_size(dtype));
    std::visit(
        [&](auto element) {
          sum += static_cast<double>(element);
          if (position < kShown) line << (position > 0 ? ", " : "") << element;
        },
        from_bits(bits, dtype));
  }
  line << (count > kShown ? ", ...]" : "]") << ", sum " << sum;
  return line.str();
}

Timing time_runs(const std::function<void()>& run) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kDuration(300);
  constexpr size_t kMinRuns = 5;
  std::vector<double> seconds;
  for (const auto first = Clock::now(); seconds.size() < kMinRuns || Clock::now() - first < kDuration;) {
    const auto start = Clock::now();
    run();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  return {seconds[seconds.size() / 2], seconds.size()};
}

std::string to_text(const Timing& timing) {
  std::ostringstream line;
  line << std::fixed << std::setprecision(timing.seconds < 1e-4 ? 2 : 0) << timing.seconds * 1e6
       << " us, the median of " << timing.runs << " runs";
  return line.str();
}

Trial::Trial(const Standalone& compiled, int threads)
    : compiled_(compiled), environment_{.threads = threads}, host_(environment_, compiled.gpu()) {
  for (const auto& [id, size] : compiled.sizes()) {
    sizes_.resize(id + 1);
    sizes_[id] = size.hint();
  }
  for (const Node& argument : compiled.arguments()) {
    const int64_t bytes = bytes_of(argument);
    const int64_t stride = 1;
    arguments_.push_back(host_.data(
        memory_.emplace_back(host_.allocate(argument.device, {DType::UInt8, {&bytes, 1}, {&stride, 1}})), true));
    copy(arguments_.back(), made_up(argument.dtype, bytes, arguments_.size()).data(), bytes);
  }
}

void Trial::copy(void* to, void* from, int64_t bytes) {
  const int64_t stride = 1;
  const Geometry flat{DType::UInt8, {&bytes, 1}, {&stride, 1}};
  host_.copy(host_.wrap(to, flat), host_.wrap(from, flat));
}

std::string Trial::summarise() {
  compiled_.run(host_, arguments_, sizes_);
  std::string lines;
  for (size_t i = compiled_.input_count(); i < arguments_.size(); ++i) {
    const Node& output = compiled_.arguments()[i];
    std::vector<std::byte> memory(bytes_of(output));
    copy(memory.data(), arguments_[i], std::ssize(memory));
    lines += text(
        "output ", i - compiled_.input_count(), ": ",
        summary_of(memory.data(), {output.dtype, hinted(output.sizes), hinted(output.as<op::Input>()->strides)}), '\n');
  }
  return lines;
}

std::string Trial::time() {
  const Timing timing = time_runs([&] {
    compiled_.run(host_, arguments_, sizes_);
    for (const Device device : compiled_.program().devices()) host_.wait_for(device);
  });
  double bytes = 0;
  for (const Node& argument : compiled_.arguments()) bytes += static_cast<double>(bytes_of(argument));
  std::ostringstream line;
  line.precision(4);
  line << to_text(timing) << "; " << bytes / timing.seconds / 1e9 << " GB/s of inputs and outputs\n";
  return line.str();
}

}  // namespace fusile::cli
