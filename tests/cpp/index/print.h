#pragma once

#include <ostream>

#include "index/expr.h"

namespace fusile {

/// Lets GoogleTest show an expression.
inline std::ostream& operator<<(std::ostream& stream, const Expr& value) { return stream << to_text(value); }

}  // namespace fusile
