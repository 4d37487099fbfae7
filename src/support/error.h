#pragma once

#include <stdexcept>
#include <string>

#include "support/text.h"

namespace fusile {

/// A failure that the caller caused or can act on.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A tensor held an index outside the dimension that it selects from.
class IndexError : public Error {
 public:
  using Error::Error;
};

/// A bug in Fusile.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace fusile

/// Checks an invariant in every build. The message is a list of parts, evaluated only on failure.
#define FUSILE_CHECK(condition, ...) \
  ((condition) ? void() : FUSILE_FAIL(#condition, " is false" __VA_OPT__(, ": ", ) __VA_ARGS__))

#define FUSILE_FAIL(...)         \
  throw ::fusile::InternalError( \
      ::fusile::text("Fusile internal error at ", __FILE_NAME__, ":", __LINE__, ": ", __VA_ARGS__))
