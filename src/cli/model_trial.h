#pragma once

#include "model/session.h"

namespace fusile::cli {

/// Whether the file is meant as a model, and not as a graph.
bool is_model(const std::filesystem::path& file);

/// The programs of a model, with their inputs and outputs. It need not be one that this machine runs.
std::string describe_model(const std::filesystem::path& file);

/// One program of a model, with inputs for it.
class ModelTrial {
 public:
  /// `files` are .npy files, in the order of the inputs or each as NAME=FILE. With none, the inputs are made up.
  ModelTrial(std::shared_ptr<const model::Package> package, const std::string& program,
             std::span<const std::string> files, int threads);

  /// Gives a line for each output. Unless `folder` is empty, it writes each there.
  std::string run(const std::filesystem::path& folder);
  std::string time();

 private:
  model::Session session_;
  const model::Entry& entry_;
  Environment environment_;
  std::vector<Array> inputs_;
};

}  // namespace fusile::cli
