#include "passes/passes.h"

#include <gmock/gmock.h>

#include <regex>
#include "backend/cpu/target.h"
#include "compile.h"
#include "graph/dot.h"
#include "graph/text/text_form.h"

namespace fusile {
namespace {

using testing::HasSubstr;

struct Library : DotLibrary {
  explicit Library(Habits its_habits) : given(its_habits) {}
  Habits habits(const Graph&, const Node&) const override { return given; }
  op::Call call(const Graph&, const Node&) const override { return {.name = "library"}; }
  std::optional<op::Call> packing(const Graph&, const Node&) const override { return {}; }
  Habits given;
};

/// Each Dot of the text gets a fallback that takes and gives row-major tensors.
Graph with_library(const std::string& text, DotLibrary::Habits habits = {}) {
  Graph graph = read_graph("fusile-graph 2\n" + text, "text", {});
  for (Node& node : graph.nodes) {
    auto* dot = std::get_if<op::Dot>(&node.op);
    if (dot == nullptr) continue;
    dot->fallback = {std::make_shared<Library>(habits), {}, contiguous_strides(node.sizes)};
    for (const ValueId operand : node.operands)
      dot->fallback->operand_strides.push_back(contiguous_strides(graph[operand].sizes));
  }
  return graph;
}

const Node& live_dot(const Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  ValueId value = 0;
  while (uses.at(value) == 0 || !graph[value].is<op::Dot>()) ++value;
  return graph[value];
}

const std::string kProduct = R"(%0 = cpu f32[4096, 4095] input 0 strides [4095, 1]
%1 = cpu f32[4095, 4093] input 1 strides [4093, 1]
%2 = cpu f32[4096, 4093] dot %0 %1
output %2 in storage 0 strides [4093, 1] at 0)";

const std::string kNormalisedConvolution = R"(%0 = cpu f32[1, 2, 5, 5] input 0 strides [50, 25, 5, 1]
%1 = cpu f32[3, 2, 3, 3] input 1 strides [18, 9, 3, 1] invariant
%2 = cpu f32[3] input 2 strides [1] invariant
%3 = cpu f32[1, 3, 3, 3] dot window [1, 1] padding [0, 0] dilation [1, 1] groups 1 %0 %1 %2
%4 = cpu f32[1, 3, 3, 3] view [d1] %2
%5 = cpu f32[1, 3, 3, 3] fma %3 %4 %4
output %5 in storage 0 strides [27, 9, 3, 1] at 0)";

bool is_generated(const std::string& text, Matmul wish, DotLibrary::Habits habits = {},
                  const char* features = "+avx2,+fma") {
  Graph graph = with_library(text, habits);
  FusionPolicy policy;
  auto target = cpu::make_target({"x86-64", features});
  return !live_dot(select_implementations(
                       graph, wish, [&](Device) { return target; }, policy))
              .as<op::Dot>()
              ->fallback;
}

TEST(Passes, AProductIsGeneratedIfItFillsItsTilesOrTheLibraryIsSlow) {
  const std::string narrow = R"(%0 = cpu f32[4, 100000] input 0 strides [100000, 1]
%1 = cpu f32[100000, 4] input 1 strides [4, 1]
%2 = cpu f32[4, 4] dot %0 %1
output %2 in storage 0 strides [4, 1] at 0)";
  EXPECT_TRUE(is_generated(kProduct, Matmul::Auto));
  EXPECT_FALSE(is_generated(kProduct, Matmul::Library));
  EXPECT_FALSE(is_generated(narrow, Matmul::Auto));
  EXPECT_TRUE(is_generated(narrow, Matmul::Auto, {.is_slow = true}));
  EXPECT_TRUE(is_generated(narrow, Matmul::Generated));
}

TEST(Passes, ALibraryKeepsTheProductsThatItHasABetterInstructionFor) {
  const auto with = [](const char* dtype) { return std::regex_replace(kProduct, std::regex("f32"), dtype); };
  const char* features = "+avx512f,+fma,+amx-bf16,+amx-fp16";
  EXPECT_TRUE(is_generated(with("f16"), Matmul::Auto));
  EXPECT_FALSE(is_generated(with("f16"), Matmul::Auto, {.is_slow = true}, features));
  EXPECT_TRUE(is_generated(with("bf16"), Matmul::Auto, {}, features));
  EXPECT_TRUE(is_generated(kProduct, Matmul::Auto, {}, features));
}

TEST(Passes, RowsArePaddedOnlyForALibraryThatNeedsIt) {
  Graph plain = with_library(kProduct);
  EXPECT_EQ(live_dot(pad_dots(plain, native_target)).sizes, (Shape{4096, 4093}));
  Graph graph = with_library(kProduct, {.row_alignment = 8});
  const Node& dot = live_dot(pad_dots(graph, native_target));
  EXPECT_EQ(dot.sizes, (Shape{4096, 4096}));
  EXPECT_EQ(depth_of(graph, dot), 4096);
  EXPECT_EQ(graph[graph.signature.outputs[0].value].sizes, (Shape{4096, 4093}));
}

TEST(Passes, ABiasIsAddedApartOnlyIfTheLibraryWouldTakeAPassForIt) {
  for (const bool is_apart : {false, true}) {
    Graph graph = with_library(kNormalisedConvolution, {.adds_bias_apart = is_apart});
    EXPECT_EQ(live_dot(split_biases(graph)).operands.size(), is_apart ? 2 : 3);
  }
}

TEST(Passes, FoldedFiltersAreHoistedAndTheirRegionSurvivesTheTextForm) {
  Graph graph = with_library(kNormalisedConvolution);
  hoist_constants(fold_batch_norms(graph), native_target);
  EXPECT_TRUE(graph[live_dot(graph).operands[1]].is<op::Result>());
  const std::string text = write_graph(graph);
  EXPECT_THAT(text, HasSubstr("hoisted"));
  EXPECT_EQ(write_graph(read_graph(text, "text", {})), text);

  std::optional<HoistedGraph> hoisted;
  EXPECT_THAT(write_graph(detach_hoisted(graph, hoisted)), testing::Not(HasSubstr("hoisted")));
  ASSERT_TRUE(hoisted);
  EXPECT_THAT(hoisted->operands, testing::ElementsAre(1, 2));
  EXPECT_EQ(hoisted->region->signature.outputs.size(), 2);
}

}  // namespace
}  // namespace fusile
