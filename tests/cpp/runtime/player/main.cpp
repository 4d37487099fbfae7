// Usage: run_saved FILE ROWS COLUMNS
// Runs a saved program on the matrix of float32 that standard input holds, and writes its outputs to standard output.

#include <array>
#include <fstream>
#include <iostream>
#include <iterator>
#include <numeric>

#include "runtime/archive.h"
#include "runtime/plain_host.h"

int main(int count, char** words) try {
  using namespace fusile;
  if (count != 4) throw Error("usage: run_saved FILE ROWS COLUMNS");
  std::ifstream file(words[1], std::ios::binary);
  const Program program = read_program(std::string(std::istreambuf_iterator<char>(file), {}));

  PlainHost host(3);
  const auto bytes_of = [&](const Handle& tensor) {
    const std::span<const int64_t> sizes = host.geometry(tensor).sizes;
    return std::accumulate(sizes.begin(), sizes.end(), int64_t{sizeof(float)}, std::multiplies());
  };
  std::array<int64_t, 2> sizes{std::stoll(words[2]), std::stoll(words[3])};
  std::vector<Handle> inputs;
  inputs.push_back(host.allocate(kHost, {DType::Float32, sizes, std::array{sizes[1], int64_t{1}}}));
  std::cin.read(static_cast<char*>(host.data(inputs[0], true)), bytes_of(inputs[0]));
  for (const Handle& output : program.run(host, std::move(inputs), sizes))
    std::cout.write(static_cast<const char*>(host.data(output, false)), bytes_of(output));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
