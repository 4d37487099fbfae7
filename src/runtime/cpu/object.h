#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace fusile::cpu {

/// An ELF object for this processor in executable memory, linked to the C library's math functions. It takes what the
/// back end emits: position-independent code and constants, and no data that is written.
class LoadedObject {
 public:
  explicit LoadedObject(std::string_view object);

  void* function(const std::string& name) const { return functions_.at(name); }

 private:
  std::shared_ptr<std::byte> memory_;
  std::map<std::string, void*> functions_;
};

}  // namespace fusile::cpu
