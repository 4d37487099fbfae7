#include <fusile/fusile.h>

#include <iostream>

int main() {
  fusile::Builder graph;
  const fusile::Size rows = graph.size(/*typical=*/64);
  const fusile::Tensor x = graph.input(fusile::DType::Float32, {rows, 3});
  const fusile::Tensor weights = fusile::elementwise("exp", {x - x.max({-1})});
  graph.output(weights / weights.sum({-1}));
  const fusile::Executable softmax(graph);

  const std::vector<float> input{1, 2, 3, 0, 0, 0};
  std::vector<float> output(input.size());
  softmax.run({input.data()}, {output.data()}, /*sizes=*/{2});

  std::cout << softmax.kernel_count() << " kernel:";
  for (const float value : output) std::cout << ' ' << value;
  std::cout << '\n';
}
