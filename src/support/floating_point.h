#pragma once

#include <cfenv>

namespace fusile {

/// Rounds to nearest and keeps subnormals on this thread for a scope, so that the mode which the caller happens to be
/// in is not built into constants.
class DefaultFloatingPoint {
 public:
  DefaultFloatingPoint() {
    (void)std::fegetenv(&before_);
    (void)std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { (void)std::fesetenv(&before_); }
  DefaultFloatingPoint(const DefaultFloatingPoint&) = delete;
  DefaultFloatingPoint& operator=(const DefaultFloatingPoint&) = delete;

 private:
  std::fenv_t before_{};
};

}  // namespace fusile
