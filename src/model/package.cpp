#include "model/package.h"

#include <algorithm>

#include "runtime/archive.h"
#include "runtime/cpu/instruction_sets.h"
#include "runtime/cpu/kernel.h"
#include "runtime/standalone_host.h"
#include "support/error.h"

namespace fusile::model {
namespace {

/// Empty if the file has no kernels that this processor runs.
std::string best_target(const Entry& entry) {
  for (const cpu::InstructionSet& set : cpu::kInstructionSets) {
    if (entry.kernels.contains(std::string(set.name)) && runs_here(set)) return std::string(set.name);
  }
  return {};
}

}  // namespace

Package::Package(const std::filesystem::path& file, std::string target, const Compiler& compile) try
    : archive_(file),
      manifest_text_(archive_.read("manifest.json")),
      manifest_(parse_manifest(manifest_text_)),
      target_(std::move(target)) {
  require(target_.empty() || runs_here(cpu::instruction_set(target_)), "this processor cannot run the target ",
          target_);
  if (target_.empty()) target_ = best_target(manifest_.programs[0]);
  find_weights();
  for (const Entry& entry : manifest_.programs) programs_.push_back(load(entry, kernels_of(entry, compile)));
  if (target_.empty()) target_ = "native";
} catch (const Error& error) {
  throw Error(text("cannot load ", file.string(), ": ", error.what()));
}

void Package::find_weights() {
  const std::map<std::string, std::string_view> tensors = parse_safetensors(archive_.read("weights.safetensors"));
  for (const std::string& name : manifest_.weights) {
    require(tensors.contains(name), "it lacks the weight ", name);
    const auto address = reinterpret_cast<uintptr_t>(weights_.emplace_back(tensors.at(name)).data());
    require(address % cpu::kCacheLineBytes == 0, "its weight ", name, " is not aligned to 64 bytes");
  }
  for (const Buffer& buffer : manifest_.state)
    require(buffer.weight < 0 || std::ssize(weight(buffer.weight)) == buffer.bytes,
            "a buffer's weight has another size");
}

Kernels Package::kernels_of(const Entry& entry, const Compiler& compile) {
  if (entry.kernels.contains(target_)) {
    Kernels kernels = entry.kernels.at(target_);
    kernels.program = archive_.read(kernels.program);
    if (!kernels.hoisted.empty()) kernels.hoisted = archive_.read(kernels.hoisted);
    return kernels;
  }
  std::vector<std::string> targets;
  for (const auto& [name, kernels] : entry.kernels) targets.push_back(name);
  require(compile != nullptr, "it has kernels for ", join(targets), ", but none for ",
          target_.empty() ? "this processor" : target_,
          ". Export it with that among its targets, or link libfusile, which compiles them");
  return compile(archive_.read(entry.graph), target_);
}

Package::Loaded Package::load(const Entry& entry, const Kernels& kernels) const {
  Loaded loaded{entry, read_program(kernels.program), {}};
  for (const auto [kind, number] : entry.operands)
    loaded.weights.push_back(kind == Operand::Kind::Weight ? weight(number).data() : nullptr);
  if (kernels.hoisted.empty()) return loaded;

  const Environment defaults;
  StandaloneHost host(defaults, nullptr);
  std::vector<Handle> operands;
  for (const int position : kernels.hoisted_operands)
    operands.push_back(host.wrap(const_cast<void*>(loaded.weights.at(position)), {}));
  loaded.hoisted = read_program(kernels.hoisted).run(host, std::move(operands), {});
  loaded.weights.resize(kernels.first_hoisted);
  for (const Handle& result : loaded.hoisted) loaded.weights.push_back(host.data(result, false));
  return loaded;
}

const Package::Loaded& Package::program(const std::string& name) const {
  if (name.empty() && programs_.size() == 1) return programs_[0];
  const auto found = std::ranges::find_if(programs_, [&](const Loaded& each) { return each.entry.name == name; });
  if (found != programs_.end()) return *found;
  std::vector<std::string> names;
  for (const Entry& entry : manifest_.programs) names.push_back(entry.name);
  throw Error(text(name.empty() ? "name one of the model's programs" : text("the model has no program '", name, "'"),
                   ". It has ", join(names)));
}

}  // namespace fusile::model
