#include "backend/cpu/schedules/pairs.h"

#include <algorithm>
#include <array>

#include "kernel/patterns/accesses.h"

namespace fusile::cpu {

bool stores_pairs(const Body& body, std::span<const int> axes) {
  constexpr int64_t kMinLine = 8;
  if (axes.size() < 2 || body.scatters() || body.axes[axes.back()].extent != 2 || mergeable_suffix(body, axes) > 1)
    return false;
  const int line = axes.end()[-2];
  return body.axes[line].extent.hint() >= kMinLine && std::ranges::all_of(accesses(body), [&](const Access& access) {
           const std::optional<Expr> step = stride_along(body, access, line);
           if (access.is_store) return step == 2 && stride_along(body, access, axes.back()) == 1;
           const int64_t widest = byte_size(body.buffers[access.buffer].dtype) > 1 ? 2 : 1;
           const int64_t known = step.value_or(-1).constant().value_or(-1);
           return known >= 0 && known <= widest;
         });
}

void store_pairs(const Body& body, CodeBuilder& code, Emitter& points, int axis, int lanes) {
  points.hoist();
  std::array halves{points.at({&axis, 1}, 0), points.at({&axis, 1}, 1)};
  // A store may overwrite what the other half loads.
  for (Emitter& half : halves) {
    for (const Body::Store& store : body.stores) half.value(store.value);
  }
  std::vector<int> order;
  for (int lane = 0; lane < lanes; ++lane) order.insert(order.end(), {lane, lanes + lane});
  const auto interleaved = [&](Reg first, Reg second) {
    return code.shuffle({code.widen(first, lanes), code.widen(second, lanes)}, order);
  };
  for (int id = 0; id < std::ssize(body.stores); ++id) {
    const Body::Store& store = body.stores[id];
    const Expr offset = halves[0].locate(store.offset);
    const std::optional<Linear> linear = lanes > 1 ? linear_in(offset, CodeBuilder::lane(lanes)) : std::nullopt;
    if (!linear || linear->coefficient != 2 || code.type(code.index(linear->rest)).lanes > 1) {
      for (Emitter& half : halves) half.store({&id, 1});
      continue;
    }
    const Reg mask = points.mask();
    code.store(store.buffer, linear->rest + CodeBuilder::lane(2 * lanes),
               interleaved(halves[0].value(store.value), halves[1].value(store.value)),
               mask == kNoReg ? kNoReg : interleaved(mask, mask));
  }
}

}  // namespace fusile::cpu
