#include "backend/gpu/schedules/horizontal/dispatcher.h"

#include "backend/gpu/nvidia/intrinsics.h"
#include "runtime/gpu/table.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

std::string print_call(const Launch& family) {
  std::vector<std::string> arguments;
  for (const Code::Buffer& buffer : family.code.buffers) {
    if (buffer.space != Code::Buffer::Space::Argument) break;
    arguments.push_back(text('(', memory_type(buffer.dtype), "*)table.at[first + ", arguments.size(), "].pointer"));
  }
  for (int id = 0; id < family.code.size_count; ++id) {
    arguments.push_back(text("table.at[first + ", arguments.size(), "].number"));
  }
  return text(family.name, '(', join(arguments), ", block, thread)");
}

}  // namespace

std::string print_dispatcher(const std::string& name, std::span<const Launch> families, size_t words, int threads,
                             bool interleaved) {
  const int cluster = families[0].cluster;
  std::string source = text("\nstruct Table { union { void* pointer; long long number; } at[", words, "]; };\n",
                            "extern \"C\" __global__ void ", families[0].bounds(threads),
                            cluster > 1 ? text("__cluster_dims__(", cluster, ", 1, 1) ") : "", name,
                            "(const __grid_constant__ Table table) {\n");
  if (interleaved) {
    source += text("  const unsigned long long position = blockIdx.x * ", threads, "ull + threadIdx.x;\n",
                   "  const unsigned block = position / table.at[", Table::kUnits, "].number;\n",
                   "  const unsigned unit = position - block * table.at[", Table::kUnits, "].number;\n");
  } else {
    source += "  const unsigned unit = blockIdx.x;\n";
  }
  source +=
      text("  int low = ", Table::kDirectory, ";\n", "  for (int count = table.at[", Table::kMembers,
           "].number; count > 1; count -= count / 2) {\n", "    if ((unsigned)(table.at[low + count / 2].number >> ",
           Table::kUnitShift, ") <= unit) low += count / 2;\n", "  }\n",
           "  const long long entry = table.at[low].number;\n", "  const int first = entry & ", Table::kFieldMask,
           ";\n", "  const unsigned ", interleaved ? "thread" : "thread = threadIdx.x, block", " = unit - (entry >> ",
           Table::kUnitShift, ");\n", "  switch (entry >> ", Table::kFamilyShift, " & ", Table::kFieldMask, ") {\n");
  for (size_t family = 0; family < families.size(); ++family) {
    source += text(family + 1 < families.size() ? text("    case ", family) : "    default", ": return ",
                   print_call(families[family]), ";\n");
  }
  return source + "  }\n}\n";
}

}  // namespace fusile::gpu
