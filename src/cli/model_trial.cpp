#include "cli/model_trial.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "cli/npy.h"
#include "cli/trial.h"
#include "model/arguments.h"
#include "support/error.h"

namespace fusile::cli {
namespace {

int64_t example_of(const model::Entry& entry, const model::Extent& extent) {
  return extent.plus + (extent.size < 0 ? 0 : extent.times * entry.sizes[extent.size].example);
}

Array made_up_input(const model::Entry& entry, const model::Input& input, uint64_t seed) {
  if (input.value) {
    const auto number = std::make_shared<int64_t>(example_of(entry, *input.value));
    return {input.dtype, {}, number.get(), {}, number};
  }
  std::vector<int64_t> sizes;
  int64_t bytes = byte_size(input.dtype);
  for (const model::Extent& size : input.sizes) bytes *= sizes.emplace_back(example_of(entry, size));
  const auto elements = std::make_shared<std::vector<std::byte>>(made_up(input.dtype, bytes, seed));
  return {input.dtype, sizes, elements->data(), {}, elements};
}

Array read_input(const std::string& path, const model::Input& input) try {
  return read_npy(model::Mapping(std::filesystem::path(path)).bytes(), input.dtype);
} catch (const Error& error) {
  throw Error(text("cannot read ", path, ": ", error.what()));
}

std::vector<Array> read_inputs(const model::Entry& entry, std::span<const std::string> files) {
  std::vector<Array> inputs(entry.inputs.size());
  require(files.size() <= inputs.size(), "'", entry.name, "' takes ", inputs.size(), " inputs, but was given ",
          files.size());
  for (size_t k = 0; k < files.size(); ++k) {
    const auto is_named = [&](const model::Input& input) { return files[k].starts_with(input.name + '='); };
    const auto named = std::ranges::find_if(entry.inputs, is_named);
    const size_t position = named == entry.inputs.end() ? k : named - entry.inputs.begin();
    const model::Input& input = entry.inputs[position];
    require(!inputs[position].owner, "the input '", input.name, "' is given twice");
    inputs[position] = read_input(files[k].substr(is_named(input) ? input.name.size() + 1 : 0), input);
  }
  for (size_t k = 0; k < inputs.size(); ++k)
    require(inputs[k].owner != nullptr, "there is no file for the input '", entry.inputs[k].name, "'");
  return inputs;
}

/// The name comes from the model, and must not lead out of the folder.
void write_output(const std::filesystem::path& folder, std::string name, const Array& array) {
  std::ranges::replace(name, '/', '_');
  const std::filesystem::path path = folder / (name + ".npy");
  std::filesystem::create_directories(folder);
  std::ofstream file(path, std::ios::binary);
  file << write_npy(array);
  file.close();
  if (!file) throw Error(text("cannot write ", path.string(), ": ", std::generic_category().message(errno)));
}

std::string describe(const model::Extent& extent) {
  if (extent.size < 0) return text(extent.plus);
  return text(extent.times == 1 ? "" : text(extent.times, '*'), 's', extent.size, extent.plus > 0 ? "+" : "",
              extent.plus == 0 ? "" : text(extent.plus));
}

}  // namespace

bool is_model(const std::filesystem::path& file) {
  if (file.extension() == ".fusile") return true;
  std::error_code unreadable;
  std::string start(2, ' ');
  if (is_regular_file(file, unreadable)) std::ifstream(file).read(start.data(), std::ssize(start));
  return start == "PK";
}

std::string describe_model(const std::filesystem::path& file) try {
  const model::Manifest manifest = model::parse_manifest(model::ZipArchive(file).read("manifest.json"));
  std::string lines;
  for (const model::Entry& entry : manifest.programs) {
    std::vector<std::string> targets;
    for (const auto& [target, kernels] : entry.kernels) targets.push_back(target);
    lines += text("program ", entry.name, ", for ", join(targets), '\n');
    for (size_t k = 0; k < entry.sizes.size(); ++k) {
      const auto [least, most, example] = entry.sizes[k];
      lines +=
          text("  size s", k, " from ", least, most == Range().max ? "" : text(" to ", most), ", like ", example, '\n');
    }
    for (const model::Input& input : entry.inputs) {
      std::vector<std::string> sizes;
      for (const model::Extent& size : input.sizes) sizes.push_back(describe(size));
      lines += text("  input ", input.name, ": ", input.dtype, '[', join(sizes), ']',
                    input.value ? " = " + describe(*input.value) : "", input.is_written ? ", written\n" : "\n");
    }
    for (const model::Output& output : entry.outputs) {
      std::vector<std::string> sizes;
      for (const int64_t size : output.sizes) sizes.push_back(size < 0 ? "?" : text(size));
      lines += text("  output ", output.name, ": ", output.dtype, '[', join(sizes), "]\n");
    }
  }
  return lines;
} catch (const Error& error) {
  throw Error(text("cannot load ", file.string(), ": ", error.what()));
}

ModelTrial::ModelTrial(std::shared_ptr<const model::Package> package, const std::string& program,
                       std::span<const std::string> files, int threads)
    : session_(std::move(package)),
      entry_(session_.package()->program(program).entry),
      environment_{.threads = threads} {
  if (!files.empty()) inputs_ = read_inputs(entry_, files);
  while (inputs_.size() < entry_.inputs.size())
    inputs_.push_back(made_up_input(entry_, entry_.inputs[inputs_.size()], inputs_.size()));
  const Device device = session_.package()->device();
  for (size_t k = 0; k < inputs_.size() && device != kHost; ++k) {
    if (entry_.inputs[k].value) continue;
    // A .npy file may be by columns. Its elements have no gaps either way.
    const std::vector<int64_t> strides = std::exchange(inputs_[k].strides, {});
    inputs_[k] = model::copied_to(device, inputs_[k], nullptr);
    inputs_[k].strides = strides;
  }
}

std::string ModelTrial::run(const std::filesystem::path& folder) {
  const std::vector<Array> outputs = session_.run(entry_.name, inputs_, environment_);
  std::string lines;
  for (size_t k = 0; k < outputs.size(); ++k) {
    const Array output = outputs[k].device == kHost ? outputs[k] : model::fetched(outputs[k]);
    if (!folder.empty()) write_output(folder, entry_.outputs[k].name, output);
    lines += text(entry_.outputs[k].name, ": ",
                  summary_of(output.data, {output.dtype, output.sizes, model::row_major_strides(output.sizes)}), '\n');
  }
  return lines;
}

std::string ModelTrial::time() {
  const model::GpuDevice* const gpu = session_.package()->gpu();
  std::optional<gpu::CurrentContext> current;
  if (gpu != nullptr) current.emplace(*gpu->context());
  const auto run_to_end = [&] {
    session_.run(entry_.name, inputs_, environment_);
    if (gpu != nullptr) gpu::wait_for_stream(nullptr);
  };
  // The first calls on a GPU load its kernels, and record them.
  for (int call = 0; call < 3 && gpu != nullptr; ++call) run_to_end();
  return to_text(time_runs(run_to_end)) + '\n';
}

}  // namespace fusile::cli
