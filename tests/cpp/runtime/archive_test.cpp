#include "runtime/archive.h"

#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <numeric>

#include "codegen/all_sizes.h"
#include "compile.h"
#include "graph/builder.h"
#include "support/dump.h"
#include "support/error.h"

namespace fusile {
namespace {

using enum ScalarOp;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// For x of any sizes: x over the sums of its rows, the sums of that along columns, and x and fmod(x, 3) side by side.
/// That takes scratch memory, several launches in one kernel, a bundle, and a call into the C library.
std::string saved_program() {
  GraphBuilder graph;
  const Shape sizes{Expr::size(0, {2, 1 << 20}, 512), Expr::size(1, {2, 1 << 20}, 256)};
  const ValueId x = graph.input(0, DType::Float32, kHost, sizes, contiguous_strides(sizes));
  const ValueId shares = graph.apply(Div, {x, graph.broadcast(graph.reduce(Add, x, {1}), sizes)});
  const ValueId wide = graph.cast(x, DType::Float64);
  const ValueId rest =
      graph.cast(graph.apply(Rem, {wide, graph.constant(3.0, DType::Float64, kHost, sizes)}), DType::Float32);
  for (const ValueId value : {shares, graph.reduce(Add, shares, {0}), graph.cat({x, rest, x, rest, x, rest}, 1)}) {
    auto& outputs = graph.signature().outputs;
    outputs.push_back({value, static_cast<int>(outputs.size()), {contiguous_strides(graph[value].sizes), 0}});
  }
  const CompiledProgram program = compile(std::move(graph).finish());
  compile_for_all_sizes(program, {0});
  return write_program(program);
}

std::vector<float> expected_outputs(std::span<const float> x, int64_t rows, int64_t columns) {
  std::vector<float> shares;
  std::vector<double> totals(columns);
  std::vector<float> pieces;
  for (int64_t row = 0; row < rows; ++row) {
    const std::span line = x.subspan(row * columns, columns);
    const double sum = std::accumulate(line.begin(), line.end(), 0.0);
    for (int64_t i = 0; i < columns; ++i) totals[i] += shares.emplace_back(static_cast<float>(line[i] / sum));
    for (int piece = 0; piece < 6; ++piece) {
      for (const float value : line) pieces.push_back(piece % 2 == 0 ? value : std::fmod(value, 3.0F));
    }
  }
  shares.insert(shares.end(), totals.begin(), totals.end());
  shares.insert(shares.end(), pieces.begin(), pieces.end());
  return shares;
}

std::vector<float> run_alone(const std::string& program, std::span<const float> x, int64_t rows, int64_t columns) {
  const auto file = write_temporary(".program", program);
  const auto input = write_temporary(".in", {reinterpret_cast<const char*>(x.data()), x.size_bytes()});
  const auto output = write_temporary(".out", "");
  const std::string command = text("'" FUSILE_RUN_SAVED "' '", file.string(), "' ", rows, ' ', columns, " < '",
                                   input.string(), "' > '", output.string(), "'");
  EXPECT_EQ(std::system(command.c_str()), 0);
  std::vector<float> values(std::filesystem::file_size(output) / sizeof(float));
  std::ifstream(output, std::ios::binary).read(reinterpret_cast<char*>(values.data()), std::ssize(values) * 4);
  for (const auto& path : {file, input, output}) std::filesystem::remove(path);
  return values;
}

TEST(Archive, RunsInAnExecutableThatLinksTheRuntimeAlone) {
  const std::string program = saved_program();
  for (const auto& [rows, columns] : {std::pair(512, 256), {7, 1001}, {301, 3}}) {
    std::vector<float> x(static_cast<size_t>(rows) * columns);
    for (size_t i = 0; i < x.size(); ++i) x[i] = 1 + static_cast<float>(i % 97) / 8;
    EXPECT_THAT(run_alone(program, x, rows, columns),
                testing::Pointwise(testing::FloatNear(1e-4), expected_outputs(x, rows, columns)));
  }
}

TEST(Archive, RefusesBytesThatAreDamaged) {
  const std::string program = saved_program();
  EXPECT_THAT([] { read_program("fusile"); }, ThrowsMessage<Error>(HasSubstr("no program")));
  for (size_t at = 0; at < program.size(); at += 1 + at / 2) {
    std::string changed = program;
    changed[at] ^= 1;
    EXPECT_THROW(read_program(changed), Error);
    EXPECT_THROW(read_program(program.substr(0, at)), Error);
  }
}

TEST(Archive, NamesTheLibraryCallThatItCannotHold) {
  Program program{ExecutionPlan{.steps = {{ExecutionPlan::Call{"aten.sort.default"}}}}};
  EXPECT_THAT([&] { write_program(program); }, ThrowsMessage<Error>(HasSubstr("aten.sort.default")));
}

}  // namespace
}  // namespace fusile
