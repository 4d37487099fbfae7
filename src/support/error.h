#pragma once

#include "fusile/basics.h"
#include "support/text.h"

namespace fusile {

/// Checks what the caller gave. Throws Error, with the parts as its message.
void require(bool holds, const auto&... message) {
  if (!holds) throw Error(text(message...));
}

}  // namespace fusile

/// Checks an invariant in every build. The message is a list of parts, evaluated only on failure.
#define FUSILE_CHECK(condition, ...) \
  ((condition) ? void() : FUSILE_FAIL(#condition, " is false" __VA_OPT__(, ": ", ) __VA_ARGS__))

#define FUSILE_FAIL(...)         \
  throw ::fusile::InternalError( \
      ::fusile::text("Fusile internal error at ", __FILE_NAME__, ":", __LINE__, ": ", __VA_ARGS__))
