#pragma once

#include <llvm-c/Core.h>

#include <memory>
#include <type_traits>

namespace fusile::cpu {

template <auto dispose>
struct Disposer {
  void operator()(auto* handle) const { dispose(handle); }
};

/// Owns a reference from LLVM's C API.
template <class Ref, auto dispose>
using Handle = std::unique_ptr<std::remove_pointer_t<Ref>, Disposer<dispose>>;

using Message = Handle<char*, LLVMDisposeMessage>;

}  // namespace fusile::cpu
