#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "frontend/aten/lowering.h"

// A `_foreach_` operator is an ordinary one, applied at each position of its lists.
namespace fusile::aten {

bool is_foreach(std::string_view name);
std::vector<std::string> foreach_operators();

/// The ordinary call that yields the result at `position`.
Operator item_of(const Operator& call, size_t position);

}  // namespace fusile::aten
