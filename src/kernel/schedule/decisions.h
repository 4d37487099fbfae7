#pragma once

#include <map>
#include <string>

namespace fusile {

/// A choice that overrules the cost model or a schedule heuristic.
struct Decision {
  std::string subject;  ///< for people
  std::string choice;

  bool operator==(const Decision&) const = default;
};

/// By id: the fingerprint of what is decided on, which is the same wherever that occurs in a graph. Users store ids, so
/// changing what goes into one retires their decisions.
using Decisions = std::map<std::string, Decision>;

}  // namespace fusile
