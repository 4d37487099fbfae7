#include "model/arguments.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/overlap.h"
#include "support/error.h"

namespace fusile::model {
namespace {

/// No machine holds more, and the sizes that a program computes from fewer do not overflow.
constexpr int64_t kMaxElements = int64_t{1} << 40;

bool is_empty(const Array& array) { return std::ranges::count(array.sizes, 0) > 0; }

/// Finds each open size where it first occurs, and holds the later occurrences to that.
class SizeBinder {
 public:
  explicit SizeBinder(const Entry& entry) : sizes(entry.sizes.size()), entry_(entry), sources_(entry.sizes.size()) {}

  /// `place` says where the number was found, and is only called for an error.
  void bind(const Extent& extent, int64_t given, const std::function<std::string()>& place) {
    const auto refuse = [&](const auto&... wanted) {
      throw Error(text(place(), " is ", given, ", but must be ", wanted...));
    };
    const auto at = [&](int64_t size) { return static_cast<__int128>(size) * extent.times + extent.plus; };
    const auto shown = [&](int64_t size) { return static_cast<int64_t>(at(size)); };
    if (extent.size < 0) return given == extent.plus ? void() : refuse(extent.plus);
    if (sources_[extent.size]) {
      if (given != at(sizes[extent.size]))
        refuse(shown(sizes[extent.size]), ", to agree with ", sources_[extent.size]());
      return;
    }
    const OpenSize& range = entry_.sizes[extent.size];
    if (given < at(range.least)) refuse("at least ", shown(range.least));
    if (given > at(range.most)) refuse("at most ", shown(range.most));
    const __int128 multiple = static_cast<__int128>(given) - extent.plus;
    if (multiple % extent.times != 0)
      refuse("a multiple of ", extent.times, extent.plus == 0 ? "" : text(" plus ", extent.plus));
    sizes[extent.size] = static_cast<int64_t>(multiple / extent.times);
    sources_[extent.size] = place;
  }

  std::vector<int64_t> sizes;

 private:
  const Entry& entry_;
  std::vector<std::function<std::string()>> sources_;
};

bool has_too_many_elements(const Array& array) {
  double elements = 1;
  for (const int64_t size : array.sizes) elements *= static_cast<double>(std::max<int64_t>(size, 1));
  return elements > static_cast<double>(kMaxElements);
}

void check_array(const Input& wanted, const Array& given, Device device) {
  const auto refuse = [&](const auto&... complaint) {
    throw Error(text("the input '", wanted.name, "' ", complaint...));
  };
  if (given.dtype != wanted.dtype)
    refuse("has the dtype ", std::min(given.dtype, DType::Opaque), ", but must have ", wanted.dtype);
  if (given.sizes.size() != wanted.sizes.size())
    refuse("has the sizes [", join(given.sizes), "], but must have ", wanted.sizes.size(), " dimensions");
  if (!given.strides.empty() && given.strides.size() != given.sizes.size())
    refuse("has ", given.sizes.size(), " sizes, but ", given.strides.size(), " strides");
  if (has_too_many_elements(given)) refuse("has over 2^40 elements");
  if (given.device != kHost && (wanted.value || device == kHost))
    refuse("is on ", given.device, ", and not on the CPU");
  if (given.device != kHost && given.device != device) refuse("is on ", given.device, ", but the model is on ", device);
  if (wanted.is_written && given.device != device) refuse("is written to, so it must be on ", device);
  if (given.data == nullptr && !is_empty(given)) refuse("has no data");
  for (size_t dim = 0; dim < given.strides.size(); ++dim) {
    if (wanted.is_written && given.strides[dim] == 0 && given.sizes[dim] > 1)
      refuse("is written to, so its elements must not share memory");
  }
}

/// The plan takes it for granted that they are apart.
void refuse_overlap(const Entry& entry, std::span<const Array> inputs) {
  if (std::ranges::none_of(entry.inputs, &Input::is_written)) return;
  std::vector<std::vector<int64_t>> strides(inputs.size());
  std::vector<Footprint> footprints;
  for (size_t k = 0; k < inputs.size(); ++k) {
    const Array& input = inputs[k];
    const auto* first = static_cast<const std::byte*>(input.data);
    strides[k] = strides_of(input);
    for (size_t dim = 0; dim < input.sizes.size() && !is_empty(input); ++dim) {
      if (strides[k][dim] < 0) first += strides[k][dim] * (input.sizes[dim] - 1) * byte_size(input.dtype);
      strides[k][dim] = std::abs(strides[k][dim]);
    }
    footprints.push_back({first, byte_size(input.dtype), input.sizes, strides[k], entry.inputs[k].is_written});
  }
  for (const auto [written, other] : find_overlaps(footprints)) {
    throw Error(text("the input '", entry.inputs[written].name, "' is written to, so it must not overlap '",
                     entry.inputs[other].name, "'"));
  }
}

struct StridedMemory {
  std::byte* data;
  std::span<const int64_t> strides;

  StridedMemory at(int64_t index, int64_t bytes) const {
    return {data + index * strides[0] * bytes, strides.subspan(1)};
  }
};

void copy_elements(StridedMemory to, StridedMemory from, std::span<const int64_t> sizes, int64_t bytes) {
  if (sizes.empty()) return void(std::memcpy(to.data, from.data, bytes));
  if (sizes.size() == 1 && to.strides[0] == 1 && from.strides[0] == 1)
    return void(std::memcpy(to.data, from.data, sizes[0] * bytes));
  for (int64_t i = 0; i < sizes[0]; ++i) copy_elements(to.at(i, bytes), from.at(i, bytes), sizes.subspan(1), bytes);
}

}  // namespace

std::vector<int64_t> strides_in_order(std::span<const int64_t> sizes, std::span<const int> order) {
  std::vector<int64_t> strides(sizes.size());
  int64_t stride = 1;
  for (size_t k = order.size(); k-- > 0;) {
    strides[order[k]] = stride;
    stride *= std::max<int64_t>(sizes[order[k]], 1);
  }
  return strides;
}

std::vector<int64_t> strides_of(const Array& array) {
  return array.strides.empty() ? row_major_strides(array.sizes) : array.strides;
}

std::vector<int64_t> row_major_strides(std::span<const int64_t> sizes) {
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  return strides_in_order(sizes, order);
}

std::vector<int64_t> check_inputs(const Entry& entry, std::span<const Array> inputs, Device device) {
  if (inputs.size() != entry.inputs.size()) {
    std::vector<std::string> names;
    for (const Input& input : entry.inputs) names.push_back(input.name);
    throw Error(text("'", entry.name, "' takes the inputs (", join(names), "), but was given ", inputs.size()));
  }
  SizeBinder binder(entry);
  for (size_t k = 0; k < inputs.size(); ++k) {
    const Input& wanted = entry.inputs[k];
    check_array(wanted, inputs[k], device);
    for (size_t dim = 0; dim < wanted.sizes.size(); ++dim)
      binder.bind(wanted.sizes[dim], inputs[k].sizes[dim],
                  [&wanted, dim] { return text("size ", dim, " of '", wanted.name, "'"); });
    if (!wanted.value) continue;
    int64_t value = 0;
    std::memcpy(&value, inputs[k].data, sizeof(value));
    binder.bind(*wanted.value, value, [&wanted] { return text("'", wanted.name, "'"); });
  }
  refuse_overlap(entry, inputs);
  return std::move(binder.sizes);
}

bool lies_as_wanted(const Input& wanted, const Array& given) {
  const std::vector<int64_t> own = strides_of(given);
  const std::vector<int64_t> strides = strides_in_order(given.sizes, wanted.order);
  bool suits = reinterpret_cast<uintptr_t>(given.data) % byte_size(given.dtype) == 0;
  for (size_t dim = 0; dim < strides.size(); ++dim) suits &= given.sizes[dim] == 1 || own[dim] == strides[dim];
  return suits || is_empty(given);
}

std::shared_ptr<void> packed_on_host(const Input& wanted, const Array& given) {
  std::shared_ptr<void> copy = host_bytes(checked_bytes(given));
  copy_elements({static_cast<std::byte*>(copy.get()), strides_in_order(given.sizes, wanted.order)},
                {static_cast<std::byte*>(given.data), strides_of(given)}, given.sizes, byte_size(given.dtype));
  return copy;
}

std::vector<Array> checked_outputs(const Entry& entry, std::vector<Array> results,
                                   const std::function<bool(const Array&)>& holds) {
  require(results.size() == entry.outputs.size() + entry.checks.size(), "the manifest does not describe the program");
  for (size_t k = 0; k < entry.checks.size(); ++k) require(holds(results[entry.outputs.size() + k]), entry.checks[k]);
  results.resize(entry.outputs.size());
  return results;
}

int64_t checked_bytes(const Array& array) {
  require(array.dtype < DType::Opaque, "the array has a dtype that no model takes");
  if (has_too_many_elements(array) || std::ranges::any_of(array.sizes, [](int64_t size) { return size < 0; }))
    throw Error(text("an array cannot have the sizes [", join(array.sizes), ']'));
  return std::accumulate(array.sizes.begin(), array.sizes.end(), int64_t{byte_size(array.dtype)}, std::multiplies());
}

std::shared_ptr<void> host_bytes(int64_t bytes) {
  return {::operator new(bytes), [](void* own) { ::operator delete(own); }};
}

LaidOut::LaidOut(Host& host, const Input& wanted, const Array& given)
    : given_(given), given_strides_(strides_of(given)), strides_(strides_in_order(given.sizes, wanted.order)) {
  if (lies_as_wanted(wanted, given)) return;
  copy_ = host.allocate(kHost, {given.dtype, given.sizes, strides_});
  copy_data_ = host.data(copy_, true);
  copy_elements({static_cast<std::byte*>(copy_data_), strides_}, {static_cast<std::byte*>(given.data), given_strides_},
                given.sizes, byte_size(given.dtype));
}

void LaidOut::copy_back() const {
  if (!copy_) return;
  copy_elements({static_cast<std::byte*>(given_.data), given_strides_}, {static_cast<std::byte*>(copy_data_), strides_},
                given_.sizes, byte_size(given_.dtype));
}

}  // namespace fusile::model
