#pragma once

#include <string>
#include <vector>

#include "model/mapping.h"

namespace fusile::model {

/// A zip archive. Every method throws Error if it is damaged.
class ZipArchive {
 public:
  explicit ZipArchive(const std::filesystem::path& file);

  /// A member, checked against its CRC and aligned to 64 bytes. It stays valid as long as the archive. It is read where
  /// it lies in the file, unless another program has compressed or moved it.
  std::string_view read(const std::string& name);

 private:
  Mapping file_;
  std::vector<Mapping> copies_;
};

}  // namespace fusile::model
