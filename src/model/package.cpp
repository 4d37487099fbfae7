#include "model/package.h"

#include <algorithm>

#include "runtime/archive.h"
#include "runtime/cpu/instruction_sets.h"
#include "runtime/cpu/kernel.h"
#include "runtime/gpu/memory.h"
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

Package::Package(const std::filesystem::path& file, std::string target, const GpuOptions& options,
                 const Compiler& compile) try
    : archive_(file),
      manifest_text_(archive_.read("manifest.json")),
      manifest_(parse_manifest(manifest_text_)),
      target_(std::move(target)),
      replays_calls_(options.cuda_graphs) {
  if (manifest_.device == Device::Kind::Cuda) gpu_ = std::make_unique<const GpuDevice>(options.index);
  choose_target();
  find_weights();
  if (gpu_) upload_weights();
  for (const Entry& entry : manifest_.programs) programs_.push_back(load(entry, kernels_of(entry, compile)));
  if (target_.empty()) target_ = "native";
} catch (const Error& error) {
  throw Error(text("cannot load ", file.string(), ": ", error.what()));
}

void Package::choose_target() {
  if (gpu_) {
    // Code for one GPU may ask for more shared memory than a later one of its family has.
    require(target_.empty() || target_ == gpu_->target(), "it is for a GPU, and ", device(), " runs only the target ",
            gpu_->target(), ", not ", target_);
    target_ = gpu_->target();
    return;
  }
  require(target_.empty() || runs_here(cpu::instruction_set(target_)), "this processor cannot run the target ",
          target_);
  if (target_.empty()) target_ = best_target(manifest_.programs[0]);
}

void Package::find_weights() {
  const std::map<std::string, std::string_view> tensors = parse_safetensors(archive_.read("weights.safetensors"));
  for (const std::string& name : manifest_.weights) {
    require(tensors.contains(name), "it lacks the weight ", name);
    const auto address = reinterpret_cast<uintptr_t>(weights_.emplace_back(tensors.at(name)).data());
    require(address % cpu::kCacheLineBytes == 0, "its weight ", name, " is not aligned to 64 bytes");
    addresses_.push_back(weights_.back().data());
  }
  for (const Buffer& buffer : manifest_.state) {
    require(buffer.weight < 0 || std::ssize(weight(buffer.weight)) == buffer.bytes,
            "a buffer's weight has another size");
    state_offsets_.push_back(state_offsets_.back() + round_up(buffer.bytes, gpu::kAlignment));
  }
}

/// One that a buffer only starts as stays in the file.
void Package::upload_weights() {
  std::vector<std::string_view> read(weights_.size());
  for (const Entry& entry : manifest_.programs) {
    for (const auto [kind, number] : entry.operands) {
      if (kind == Operand::Kind::Weight) read[number] = weights_[number];
    }
  }
  std::tie(uploaded_, addresses_) = gpu_->upload(read);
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
  return compile(archive_.read(entry.graph), target_, device());
}

Package::Loaded Package::load(const Entry& entry, const Kernels& kernels) const {
  Loaded loaded{entry, gpu_ ? gpu_->load(kernels.program) : read_program(kernels.program), {}};
  for (const auto [kind, number] : entry.operands)
    loaded.weights.push_back(kind == Operand::Kind::Weight ? addresses_[number] : nullptr);
  if (kernels.hoisted.empty()) return loaded;

  const Environment defaults;
  StandaloneHost host(defaults, nullptr);
  std::vector<Handle> operands;
  for (const int position : kernels.hoisted_operands)
    operands.push_back(host.wrap(const_cast<void*>(loaded.weights.at(position)), {}));
  loaded.hoisted = gpu_ ? gpu_->run_once(kernels.hoisted, std::move(operands))
                        : read_program(kernels.hoisted).run(host, std::move(operands), {});
  loaded.weights.resize(kernels.first_hoisted);
  for (const Handle& result : loaded.hoisted) loaded.weights.push_back(host.data(result, false));
  return loaded;
}

std::vector<Handle> Package::Loaded::operands(Host& host, const std::function<void*(const Operand&)>& find) const {
  std::vector<Handle> tensors(weights.size());
  for (size_t position = 0; position < tensors.size(); ++position) {
    if (!program.plan.reads(position)) continue;
    const Operand operand = position < entry.operands.size() ? entry.operands[position] : Operand();
    const bool is_fixed =
        weights[position] != nullptr || operand.kind == Operand::Kind::Unused || operand.kind == Operand::Kind::Weight;
    // Kernels need only an address, and no output is a view of an operand.
    tensors[position] = host.wrap(is_fixed ? const_cast<void*>(weights[position]) : find(operand), {});
  }
  return tensors;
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
