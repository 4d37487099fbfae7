#include "model/manifest.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include <nlohmann/json.hpp>

#include "support/error.h"

namespace fusile::model {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxJsonBytes = size_t{64} << 20;
/// Of a number that a size is multiplied by or added to, so that neither overflows.
constexpr int64_t kMaxTerm = int64_t{1} << 48;
constexpr int64_t kMost = std::numeric_limits<int64_t>::max();

Json parse(std::string_view source) {
  require(source.size() <= kMaxJsonBytes, "it holds over ", kMaxJsonBytes >> 20, " MiB of JSON");
  return Json::parse(source);
}

int64_t integer(const Json& value, int64_t least, int64_t most, std::string_view what) {
  const bool is_within = value.is_number_integer() && value.get<int64_t>() >= least && value.get<int64_t>() <= most;
  require(is_within, "its ", what, " is not an integer from ", least, " to ", most);
  return value.get<int64_t>();
}

int position(const Json& value, const auto& items, std::string_view what) {
  return static_cast<int>(integer(value, 0, std::ssize(items) - 1, what));
}

auto each_of(const Json& list, const auto& read) {
  std::vector<decltype(read(list))> items;
  for (const Json& item : list.get_ref<const Json::array_t&>()) items.push_back(read(item));
  return items;
}

DType dtype_of(const Json& tensor) {
  const std::string name = tensor.at("dtype");
  const auto* found = std::ranges::find_if(kDTypes, [&](const auto& each) { return each.first == name; });
  require(found != kDTypes.end() && found->second > 0, "it has the unknown dtype '", name, "'");
  return static_cast<DType>(found - kDTypes.begin());
}

Input input_of(const Json& json, const std::vector<OpenSize>& sizes) {
  const auto extent_of = [&](const Json& extent) -> Extent {
    if (extent.is_number()) return {-1, 0, integer(extent, -kMost, kMost, "size")};
    return {position(extent.at("size"), sizes, "open size"), integer(extent.at("times"), 1, kMaxTerm, "factor"),
            integer(extent.at("plus"), -kMaxTerm, kMaxTerm, "term")};
  };
  Input input{json.at("name"), dtype_of(json), each_of(json.at("sizes"), extent_of), {}, json.at("written")};
  input.order = each_of(json.at("order"), [&](const Json& dim) { return position(dim, input.sizes, "dimension"); });
  std::vector<int> dims(input.sizes.size());
  std::iota(dims.begin(), dims.end(), 0);
  require(std::ranges::is_permutation(input.order, dims), "the order of '", input.name, "' is no permutation");
  if (json.contains("value")) input.value = extent_of(json.at("value"));
  require(!input.value || (input.dtype == DType::Int64 && dims.empty()), "'", input.name, "' is no integer");
  return input;
}

Operand operand_of(const Json& json, const Entry& entry, const Manifest& manifest) {
  using enum Operand::Kind;
  if (json.is_null()) return {};
  if (json.contains("input")) return {Input, position(json.at("input"), entry.inputs, "input")};
  if (json.contains("weight")) return {Weight, position(json.at("weight"), manifest.weights, "weight")};
  if (json.contains("state")) return {State, position(json.at("state"), manifest.state, "buffer")};
  return {Seeds, integer(json.at("seeds"), 1, kMaxJsonBytes, "number of seeds")};
}

Entry entry_of(const Json& json, const Manifest& manifest) {
  Entry entry{.name = json.at("name"), .graph = json.at("graph"), .checks = json.at("checks")};
  entry.sizes = each_of(json.at("sizes"), [](const Json& size) {
    const auto number = [&](const char* key) { return integer(size.at(key), 0, kMost, "range"); };
    return OpenSize{number("least"), number("most"), number("example")};
  });
  entry.inputs = each_of(json.at("inputs"), [&](const Json& input) { return input_of(input, entry.sizes); });
  entry.operands = each_of(json.at("operands"), [&](const Json& each) { return operand_of(each, entry, manifest); });
  entry.outputs = each_of(json.at("outputs"), [](const Json& output) {
    const auto size_of = [](const Json& size) { return integer(size, -1, kMost, "size"); };
    return Output{output.at("name"), dtype_of(output), each_of(output.at("sizes"), size_of)};
  });
  for (const auto& [target, own] : json.at("kernels").get_ref<const Json::object_t&>()) {
    Kernels& kernels = entry.kernels[target] = {own.at("program")};
    if (!own.contains("hoisted")) continue;
    kernels.hoisted = own.at("hoisted");
    kernels.hoisted_operands = each_of(own.at("hoisted_operands"),
                                       [&](const Json& each) { return position(each, entry.operands, "operand"); });
    kernels.first_hoisted =
        static_cast<int>(integer(own.at("first_hoisted"), 0, std::ssize(entry.operands), "operand"));
  }
  return entry;
}

}  // namespace

Manifest parse_manifest(std::string_view json) try {
  const Json root = parse(json);
  require(root.contains("format") && root.at("format") == "fusile-model", "it is not a model that Fusile exported");
  const int64_t version = integer(root.at("version"), 1, kMost, "version");
  require(version <= kModelVersion, "it has version ", version, " of the format, and this Fusile reads up to version ",
          kModelVersion, ". Upgrade Fusile");
  Manifest manifest{root.at("weights")};
  const std::string device = version == 1 ? "cpu" : root.at("device").get<std::string>();
  require(device == "cpu" || device == "cuda", "it is for the unknown device '", device, "'");
  manifest.device = device == "cpu" ? Device::Kind::Cpu : Device::Kind::Cuda;
  manifest.state = each_of(root.at("state"), [&](const Json& buffer) {
    const Json& weight = buffer.at("weight");
    return Buffer{integer(buffer.at("bytes"), 0, kMaxTerm, "size of a buffer"),
                  weight.is_null() ? -1 : position(weight, manifest.weights, "weight")};
  });
  manifest.programs = each_of(root.at("programs"), [&](const Json& entry) { return entry_of(entry, manifest); });
  require(!manifest.programs.empty(), "it holds no program");
  return manifest;
} catch (const Json::exception& error) {
  throw Error(text("its manifest is damaged: ", error.what()));
}

std::map<std::string, std::string_view> parse_safetensors(std::string_view file) try {
  uint64_t length = 0;
  require(file.copy(reinterpret_cast<char*>(&length), sizeof(length)) == sizeof(length) &&
              length <= file.size() - sizeof(length),
          "its weights are cut short");
  const Json header = parse(file.substr(sizeof(length), length));
  const std::string_view data = file.substr(sizeof(length) + length);
  std::map<std::string, std::string_view> tensors;
  for (const auto& [name, tensor] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    const int64_t start = integer(tensor.at("data_offsets").at(0), 0, std::ssize(data), "start of a weight");
    const int64_t end = integer(tensor.at("data_offsets").at(1), start, std::ssize(data), "end of a weight");
    tensors[name] = data.substr(start, end - start);
  }
  return tensors;
} catch (const Json::exception& error) {
  throw Error(text("its weights are damaged: ", error.what()));
}

}  // namespace fusile::model
