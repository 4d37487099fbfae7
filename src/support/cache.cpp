#include "support/cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "support/error.h"
#include "support/fork.h"
#include "support/hash.h"

namespace fusile {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultMegabytes = 512;
/// Half-written files end in it too, so those of a killed process are dropped in their turn.
constexpr std::string_view kSuffix = ".fusile-cache";
/// Each process looks at the folder's size again when it has added this share of the bound.
constexpr int64_t kLooksPerBound = 8;

struct Close {
  void operator()(FILE* file) const { (void)std::fclose(file); }
};
using File = std::unique_ptr<FILE, Close>;

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one
  return value == nullptr ? "" : value;
}

/// An entry is the fingerprint of all that follows it, then this, then the value.
std::string heading_of(const std::string& key) { return text(key.size(), '\n', key); }

/// Whether so much has been written to the folder that it may be past its bound. A process starts by not knowing.
bool is_time_to_look(const fs::path& folder, int64_t added, int64_t allowance) {
  static auto& mutex = *new ForkSafeMutex;
  static auto* const since_look = new std::map<fs::path, int64_t>;
  const std::lock_guard lock(mutex);
  int64_t& bytes = since_look->try_emplace(folder, allowance).first->second;
  bytes = bytes + added > allowance ? 0 : bytes + added;
  return bytes == 0;
}

}  // namespace

Cache Cache::from_environment() {
  int64_t megabytes = kDefaultMegabytes;
  if (const std::string_view given = variable("FUSILE_CACHE_MB"); !given.empty()) {
    uint32_t parsed = 0;
    const auto [end, failure] = std::from_chars(given.begin(), given.end(), parsed);
    if (failure != std::errc() || end != given.end()) {
      throw Error(text("FUSILE_CACHE_MB must be a whole number of megabytes, or 0 for no cache, not '", given, "'"));
    }
    megabytes = parsed;
  }
  const fs::path folder = !variable("FUSILE_CACHE_DIR").empty() ? fs::path(variable("FUSILE_CACHE_DIR"))
                          : !variable("XDG_CACHE_HOME").empty() ? fs::path(variable("XDG_CACHE_HOME")) / "fusile"
                          : !variable("HOME").empty()           ? fs::path(variable("HOME")) / ".cache/fusile"
                                                                : fs::path();
  return {folder, folder.empty() ? 0 : megabytes << 20};
}

fs::path Cache::path_of(const std::string& key) const { return folder_ / text(fingerprint(key), kSuffix); }

std::optional<std::string> Cache::find(const std::string& key) const {
  if (most_bytes_ == 0) return {};
  const File file(std::fopen(path_of(key).c_str(), "rbe"));
  struct stat status {};
  if (!file || fstat(fileno(file.get()), &status) != 0) return {};
  const bool is_trusted =
      (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  if (!is_trusted || status.st_size > most_bytes_) return {};

  std::string bytes(status.st_size, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  const std::string heading = heading_of(key);
  const std::string_view content = std::string_view(bytes).substr(std::min(kFingerprintLength, bytes.size()));
  if (!content.starts_with(heading) || !bytes.starts_with(fingerprint(content))) return {};
  futimens(fileno(file.get()), nullptr);
  return std::string(content.substr(heading.size()));
}

void Cache::store(const std::string& key, const std::string& value) const {
  const std::string content = heading_of(key) + value;
  const std::string bytes = fingerprint(content) + content;
  const int64_t allowance = most_bytes_ / kLooksPerBound;
  if (std::ssize(bytes) > allowance) return;

  std::error_code failure;
  if (fs::create_directories(folder_, failure)) fs::permissions(folder_, fs::perms::owner_all, failure);
  std::string draft = folder_ / text("draft-XXXXXX", kSuffix);
  const int descriptor = mkostemps(draft.data(), kSuffix.size(), O_CLOEXEC);  // for its owner alone
  if (descriptor < 0) return;
  const bool is_whole = write(descriptor, bytes.data(), bytes.size()) == std::ssize(bytes);
  if (close(descriptor) != 0 || !is_whole || std::rename(draft.c_str(), path_of(key).c_str()) != 0) {
    fs::remove(draft, failure);
  }
  if (is_time_to_look(folder_, std::ssize(bytes), allowance)) shrink_to(most_bytes_ - allowance);
}

std::string Cache::find_or_make(const std::string& key, const std::function<std::string()>& make) const {
  if (std::optional<std::string> found = find(key)) return std::move(*found);
  std::string value = make();
  store(key, value);
  return value;
}

int64_t Cache::shrink_to(int64_t bytes) const {
  std::vector<std::tuple<fs::file_time_type, int64_t, fs::path>> entries;
  int64_t total = 0;
  std::error_code failure;
  for (fs::directory_iterator file(folder_, failure), end; file != end; file.increment(failure)) {
    const auto size = static_cast<int64_t>(file->file_size(failure));
    if (failure || file->path().extension() != kSuffix) continue;
    entries.emplace_back(file->last_write_time(failure), size, file->path());
    total += size;
  }
  std::ranges::sort(entries);
  for (const auto& [used, size, path] : entries) {
    if (total <= bytes && bytes > 0) break;
    fs::remove(path, failure);
    if (!failure) total -= size;
  }
  return total;
}

}  // namespace fusile
