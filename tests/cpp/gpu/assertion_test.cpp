#include <array>

#include "gpu/cases.h"
#include "gpu/emulator/emulator.h"
#include "gpu/serial_launcher.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

// A real GPU would lose its context to the assertion.
TEST(Assertion, StopsAKernelAtAnIndexOutOfRange) {
  const Case test = embedding(4, 2, 8);
  const auto target = make_emulator();
  const Bundle bundle = test.kernel(*target);
  const auto kernel = target->load(target->compile(bundle, target->choose(bundle)));

  alignas(16) std::array<float, 32> table{};
  alignas(16) std::array<float, 16> rows{};
  alignas(16) std::array<int64_t, 2> ids{};
  const auto run = [&](int64_t id) {
    ids[1] = id;
    SerialLauncher launcher;
    kernel->run(std::array<void*, 3>{table.data(), ids.data(), rows.data()}, {}, launcher);
  };
  EXPECT_NO_THROW(run(3));
  EXPECT_NO_THROW(run(-4));
  EXPECT_THROW(run(4), IndexError);
  EXPECT_THROW(run(-5), IndexError);
  EXPECT_THROW(run(int64_t{1} << 32), IndexError);
}

}  // namespace
}  // namespace fusile::gpu
