#pragma once

#include <dlfcn.h>

#include <initializer_list>

#include "support/error.h"

namespace fusile::gpu {

/// A shared library that is opened at run time, so that building needs no CUDA toolkit. It stays loaded.
class Library {
 public:
  /// Prefers a copy that the process already holds, since that is the version that PyTorch was built for.
  Library(std::initializer_list<const char*> names, const char* remedy) {
    for (const int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const char* name : names) {
        name_ = name;
        handle_ = dlopen(name, flags);
        if (handle_ != nullptr) return;
      }
    }
    throw Error(text("Fusile cannot load ", join(names, " or "), " (", dlerror(), "). ", remedy));
  }

  /// Converts to the function pointer that it initialises.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol operator[](const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) throw Error(text(name_, " is too old for Fusile: it has no ", name));
    return {address};
  }

 private:
  const char* name_ = nullptr;
  void* handle_ = nullptr;
};

}  // namespace fusile::gpu
