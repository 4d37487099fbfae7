#include "programs/library_calls.h"

#include "runtime/host.h"

namespace fusile {
namespace {

enum class Manner : uint8_t { Allocates, Fills, Aliases };

class Identity final : public LibraryCall {
 public:
  explicit Identity(Manner manner) : manner_(manner) {}

  Traits traits() const override { return {.fills_result = manner_ == Manner::Fills}; }

  void run(Host& host, std::span<const Handle> operands, std::span<Handle> results,
           std::span<int64_t> /*sizes*/) const override {
    const Geometry geometry = host.geometry(operands[0]);
    if (manner_ == Manner::Aliases) {
      results[0] = host.share(operands[0], geometry.dtype);
      return;
    }
    if (manner_ == Manner::Allocates) results[0] = host.allocate({}, geometry);
    host.copy(results[0], operands[0]);
  }

 private:
  Manner manner_;
};

}  // namespace

std::vector<reference::IdentityCall> identity_calls() {
  return {{std::make_shared<Identity>(Manner::Allocates)},
          {.callee = std::make_shared<Identity>(Manner::Allocates), .has_effects = true},
          {std::make_shared<Identity>(Manner::Fills)},
          {.callee = std::make_shared<Identity>(Manner::Fills), .has_effects = true},  // its result may be unused
          {.callee = std::make_shared<Identity>(Manner::Aliases), .aliases = true}};
}

}  // namespace fusile
