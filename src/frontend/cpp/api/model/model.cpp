#include "fusile/model.h"

#include "compiler.h"
#include "model/session.h"

namespace fusile {

struct Model::Impl : model::Session {
  using Session::Session;
};

Model::Model(const std::filesystem::path& file, const std::string& target, const GpuOptions& gpu)
    : impl_(std::make_shared<Impl>(std::make_shared<const model::Package>(file, target, gpu, compiler_of_models()))) {}

std::vector<Array> Model::run(const std::vector<Array>& inputs, const Environment& environment) const {
  return impl_->run({}, inputs, environment);
}

std::vector<Array> Model::run(const std::string& program, const std::vector<Array>& inputs,
                              const Environment& environment) const {
  return impl_->run(program, inputs, environment);
}

Model Model::fresh() const {
  Model other = *this;
  other.impl_ = std::make_shared<Impl>(impl_->package());
  return other;
}

void Model::reset() const { impl_->reset(); }

void Model::seed(uint64_t value) const { impl_->seed(value); }

std::vector<std::string> Model::programs() const {
  std::vector<std::string> names;
  for (const model::Entry& entry : impl_->package()->manifest().programs) names.push_back(entry.name);
  return names;
}

std::vector<Parameter> Model::inputs(const std::string& program) const {
  std::vector<Parameter> parameters;
  for (const model::Input& input : impl_->package()->program(program).entry.inputs) {
    parameters.push_back({input.name, input.dtype, {}});
    for (const model::Extent& size : input.sizes) parameters.back().sizes.push_back(size.size < 0 ? size.plus : -1);
  }
  return parameters;
}

std::vector<Parameter> Model::outputs(const std::string& program) const {
  std::vector<Parameter> parameters;
  for (const auto& [name, dtype, sizes] : impl_->package()->program(program).entry.outputs)
    parameters.push_back({name, dtype, sizes});
  return parameters;
}

std::string Model::target() const { return impl_->package()->target(); }

Device Model::device() const { return impl_->package()->device(); }

Array copy_to(Device device, const Array& array, void* stream) { return model::copied_to(device, array, stream); }

}  // namespace fusile
