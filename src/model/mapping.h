#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace fusile::model {

/// Whole pages of memory. A copy refers to the same ones.
class Mapping {
 public:
  Mapping() = default;
  /// Zeros, which take no memory until they are written.
  explicit Mapping(size_t bytes);
  /// To be read only. Throws Error, with the system's reason alone.
  explicit Mapping(const std::filesystem::path& file);

  char* data() const { return pages_.get(); }
  std::string_view bytes() const { return {data(), bytes_}; }
  /// Lets go of the pages of a file that hold `part`. They come back from the system's cache when they are next read.
  static void release(std::string_view part);

 private:
  Mapping(size_t bytes, int protection, int descriptor);

  std::shared_ptr<char> pages_;
  size_t bytes_ = 0;
};

}  // namespace fusile::model
