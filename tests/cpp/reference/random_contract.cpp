#include "reference/generator.h"

namespace fusile::reference {

void Generator::add_output(ValueId value) {
  const Shape strides = any_strides(sizes(value));
  if (dice_.one_in(6)) return add_views(value, strides, std::nullopt);
  builder_.signature().outputs.push_back({value, storages_++, {strides, dice_.one_in(10) ? 3 : 0}});
}

/// Outputs that share the memory in which `base` lies with `strides`. They may overlap, and may leave parts of it out.
void Generator::add_views(ValueId base, const Shape& strides, std::optional<ValueId> input) {
  const Shape whole = sizes(base);
  const int storage = storages_++;
  for (int count = dice_.between(1, 3); count > 0; --count) {
    const std::vector<int> order = dice_.permutation(whole.size());
    Shape part(whole.size());
    Shape map(whole.size());
    for (size_t dim = 0; dim < whole.size(); ++dim) {
      const Expr start = dice_.one_in(4) ? floor_div(whole[dim], 2) : 0;
      const int stride = dice_.one_in(6) ? 2 : 1;
      const Expr length = ceil_div(dice_.one_in(6) ? floor_div(whole[dim], 2) : whole[dim] - start, stride);
      part[order[dim]] = length;
      map[dim] = start + stride * Expr::variable(Role::Dim, order[dim], length);
    }
    if (dice_.one_in(6)) part.emplace_back(3);  // a broadcast
    const Strided layout = as_strided(dot(map, strides), index_variables(Role::Dim, part)).value();
    const ValueId view = builder_.view(base, part, map);
    builder_.signature().outputs.push_back({view, storage, layout, input});
  }
}

}  // namespace fusile::reference
