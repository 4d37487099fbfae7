#include "cpu/executable.h"

#include "support/error.h"

namespace fusile::cpu {
namespace {

std::string launch_name(size_t number) { return text("launch", number); }

std::string print_module(std::span<const Launch> launches, const Processor& processor) {
  IrWriter ir;
  for (size_t i = 0; i < launches.size(); ++i) print(launches[i].code, launch_name(i), processor, ir);
  return std::move(ir).finish();
}

}  // namespace

Executable::Executable(std::span<const Launch> launches, const Processor& processor)
    : source_(print_module(launches, processor)), code_(source_, processor) {
  for (const Launch& launch : launches) {
    const auto entry = reinterpret_cast<EntryPoint>(code_.function(launch_name(functions_.size())));
    functions_.push_back({entry, launch.tasks, launch.points});
  }
}

void raise(Fault fault) {
  if (fault == Fault::IndexOutOfRange) throw IndexError("index out of range");
  if (fault == Fault::DivisionByZero) throw Error("ZeroDivisionError");
}

}  // namespace fusile::cpu
