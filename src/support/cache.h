#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace fusile {

/// Bytes that outlive the process, a file for each key. Any number of processes may share a folder.
///
/// An entry is used only if its key and checksum match, and if no other user could have written it. Whatever goes wrong
/// with the disk is a miss.
class Cache {
 public:
  Cache(std::filesystem::path folder, int64_t most_bytes) : folder_(std::move(folder)), most_bytes_(most_bytes) {}
  /// As FUSILE_CACHE_DIR and FUSILE_CACHE_MB say now. Throws Error if the latter is no size.
  static Cache from_environment();

  std::optional<std::string> find(const std::string& key) const;
  /// May drop the entries that were used longest ago.
  void store(const std::string& key, const std::string& value) const;
  /// The entry for `key`, which `make` gives if there is none.
  std::string find_or_make(const std::string& key, const std::function<std::string()>& make) const;

  const std::filesystem::path& folder() const { return folder_; }
  /// Zero if the cache is off.
  int64_t most_bytes() const { return most_bytes_; }
  /// Drops entries until they take up at most `bytes`, and returns what they do. Other files are left alone.
  int64_t shrink_to(int64_t bytes) const;

 private:
  std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path folder_;
  int64_t most_bytes_;
};

}  // namespace fusile
