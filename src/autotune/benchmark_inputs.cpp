#include "autotune/benchmark_inputs.h"

#include <algorithm>
#include <cstring>

#include "support/error.h"
#include "support/hash.h"

namespace fusile::autotune {
namespace {

/// A pointer keeps the alignment that it has in the plan, up to this.
constexpr int64_t kAlignment = 256;
/// A block repeats this many made-up elements.
constexpr int64_t kPatternLength = 1 << 16;
/// Copies of the inputs stop at either limit. The bytes are more than a last-level cache holds.
constexpr int64_t kMaxCopies = 8;
constexpr int64_t kMaxCopiedBytes = 256 << 20;

/// By buffer: the least bound that an index which is computed from it is checked against, or 0.
std::vector<int64_t> index_bounds_of(const Body& body) {
  std::vector<int64_t> by_term(body.terms.size());
  std::vector<int64_t> by_buffer(body.buffers.size());
  const auto tighten = [](int64_t& bound, int64_t other) {
    if (other > 0) bound = bound == 0 ? other : std::min(bound, other);
  };
  for (auto id = static_cast<TermId>(body.terms.size()) - 1; id >= 0; --id) {
    const Term& term = body.terms[id];
    if (const auto* check = term.as<term::CheckedIndex>()) by_term[id] = check->bound.hint();
    if (const auto* load = term.as<term::Load>()) {
      tighten(by_buffer[load->buffer], by_term[id]);
    } else {
      for (const TermId operand : term.operands) tighten(by_term[operand], by_term[id]);
    }
  }
  return by_buffer;
}

/// By buffer: its index bound, and whether it is written.
std::vector<std::pair<int64_t, bool>> uses_of(const TimedKernel& call) {
  std::vector<std::pair<int64_t, bool>> uses;
  if (call.library != nullptr) {
    for (size_t i = 0; i < call.launches[0].size(); ++i) uses.emplace_back(0, i >= call.library->operands.size());
    return uses;
  }
  for (const auto& [body, members, assumed] : call.instance->bundle.families) {
    const std::vector<int64_t> bounds = index_bounds_of(body);
    for (size_t i = 0; i < members * bounds.size(); ++i)
      uses.emplace_back(bounds[i % bounds.size()], body.buffers[i % bounds.size()].written);
  }
  return uses;
}

uint64_t made_up_bits(DType dtype, int64_t index_bound, uint64_t random) {
  if (is_float(dtype)) return to_bits(convert(0.5 + static_cast<double>(random % 1024) / 1024, dtype), dtype);
  if (dtype == DType::Bool) return random % 2;
  // Any integer may be a divisor too, so it is zero only if nothing else is an index.
  return index_bound == 1 ? 0 : 1 + random % (index_bound > 0 ? index_bound - 1 : 15);
}

int64_t first_byte(const Place& place) { return place.layout.offset.hint() * byte_size(place.dtype); }

int64_t input_bytes(const std::vector<Storage>& storages) {
  int64_t bytes = 0;
  for (const Storage& storage : storages) {
    if (storage.kind == Storage::Kind::Input) bytes += storage.hinted_bytes();
  }
  return bytes;
}

}  // namespace

/// The part of a storage that one side touches.
struct BenchmarkInputs::Need {
  Kind kind;
  int64_t begin;  ///< in bytes
  int64_t end;
  bool is_input;
};

std::map<StorageId, BenchmarkInputs::Need> BenchmarkInputs::needs_of(const Candidate& side) {
  std::map<StorageId, Need> needs;
  for (const TimedKernel& call : side.calls) {
    const std::vector<std::pair<int64_t, bool>> uses = uses_of(call);
    for (size_t i = 0; i < call.launches.size() * uses.size(); ++i) {
      const Place& place = call.launches[i / uses.size()][i % uses.size()];
      const auto [index_bound, is_written] = uses[i % uses.size()];
      const Storage& storage = (*side.storages)[place.storage];
      const int64_t begin = first_byte(place) / kAlignment * kAlignment;
      const Kind kind{storage.device, place.dtype, 0, 0, false};
      Need& need = needs.try_emplace(place.storage, Need{kind, begin, begin, storage.kind == Storage::Kind::Input})
                       .first->second;
      need.begin = std::min(need.begin, begin);
      need.end = std::max(
          need.end, first_byte(place) + span_of(place.sizes, place.layout.strides).hint() * byte_size(place.dtype));
      need.kind.is_written |= is_written;
      need.kind.index_bound = std::max(need.kind.index_bound, index_bound);
      need.kind.elements = (need.end - need.begin) / byte_size(need.kind.dtype) + 1;
    }
  }
  return needs;
}

Handle BenchmarkInputs::make_block(const Kind& kind, int number) const {
  const int bytes = byte_size(kind.dtype);
  const int64_t length = std::min(kind.elements, kPatternLength);
  std::vector<uint64_t> pattern(length);
  for (int64_t i = 0; i < length; ++i) {
    const uint64_t bits = made_up_bits(kind.dtype, kind.index_bound, mix(mix(number, i), kind.elements));
    std::memcpy(reinterpret_cast<std::byte*>(pattern.data()) + i * bytes, &bits, bytes);
  }
  // As bytes, which any host can copy.
  const std::array<int64_t, 2> sizes{(kind.elements + length - 1) / length, length * bytes};
  Handle block = host_.allocate(kind.device, {DType::UInt8, sizes, std::array<int64_t, 2>{sizes[1], 1}});
  if (kind.device == kHost) prefer_huge_pages(host_.data(block, true), sizes[0] * sizes[1]);
  host_.copy(block, host_.wrap(pattern.data(), {DType::UInt8, sizes, std::array<int64_t, 2>{0, 1}}));
  return block;
}

std::array<std::vector<BenchmarkInputs::Pointers>, 2> BenchmarkInputs::provide(const Comparison& comparison) {
  const std::array needs{needs_of(comparison[0]), needs_of(comparison[1])};
  int64_t own_input_bytes = 1;
  for (const auto& [storage, need] : needs[0]) own_input_bytes += need.is_input ? need.end - need.begin : 0;
  const int64_t between_uses = std::min(input_bytes(*comparison[0].storages), kMaxCopiedBytes);
  const int64_t copies = std::clamp<int64_t>((between_uses + own_input_bytes * 3 / 4) / own_input_bytes, 1, kMaxCopies);

  // By side, copy and storage.
  std::array<std::vector<std::map<StorageId, Blocks::key_type>>, 2> chosen;
  Blocks wanted;
  for (const int side : {0, 1}) {
    std::map<Kind, int> taken;
    for (int64_t copy = 0; copy < copies; ++copy) {
      auto& own = chosen[side].emplace_back();
      for (const auto& [storage, need] : needs[side]) {
        own[storage] =
            copy == 0 || need.is_input ? std::pair(need.kind, taken[need.kind]++) : chosen[side][0].at(storage);
        if (!wanted.insert(blocks_.extract(own[storage])).inserted) wanted.try_emplace(own[storage]);
      }
    }
  }
  blocks_ = std::move(wanted);
  for (auto& [key, block] : blocks_) {
    if (!block) block = make_block(key.first, key.second);
  }

  std::array<std::vector<Pointers>, 2> result;
  for (const int side : {0, 1}) {
    for (const auto& own : chosen[side]) {
      const auto pointer_to = [&](const Place& place) -> void* {
        auto* block = static_cast<std::byte*>(host_.data(blocks_.at(own.at(place.storage)), true));
        return block + (first_byte(place) - needs[side].at(place.storage).begin);
      };
      Pointers& pointers = result[side].emplace_back();
      for (const TimedKernel& call : comparison[side].calls) {
        pointers.emplace_back();
        for (const std::vector<Place>& buffers : call.launches)
          std::ranges::transform(buffers, std::back_inserter(pointers.back().emplace_back()), pointer_to);
      }
    }
  }
  return result;
}

}  // namespace fusile::autotune
