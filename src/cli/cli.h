#pragma once

#include <string>
#include <vector>

namespace fusile::cli {

/// The `fusile` command, given the words after its name. It prints, and returns the exit status: 1 for a failure and 2
/// for a wrong use. `pytorch` is what `doctor` says of that.
int main(const std::vector<std::string>& words, const std::string& pytorch);

}  // namespace fusile::cli
