#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace fusile {

/// If FUSILE_DUMP names a folder, writes `contents()` to a new file there, whose name ends in `name`. The names sort in
/// the order of the calls. Throws Error if that fails.
void dump(std::string_view name, const std::function<std::string()>& contents);

/// Writes a new file, which only its owner can read, in the folder for temporary ones. Throws Error if that fails.
std::filesystem::path write_temporary(std::string_view suffix, std::string_view contents);

}  // namespace fusile
