#include "graph/text/text_form.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <regex>

#include "reference/random_graph.h"
#include "support/error.h"

namespace fusile {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const std::filesystem::path kHere = std::filesystem::path(FUSILE_TESTS_FOLDER) / "text";

std::string contents_of(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string reprinted(std::string_view source) { return write_graph(read_graph(source, "file")); }

TEST(TextForm, RandomGraphsReadBackAsTheyWereWritten) {
  for (int seed = 0; seed < 340; ++seed) {
    const Device device{seed % 2 == 0 ? Device::Kind::Cpu : Device::Kind::Cuda};
    const Graph graph =
        reference::random_graph(seed, device, {{}, {.aliases = true, .has_effects = true}}, seed >= 300).graph;
    const std::string written = write_graph(graph);
    SCOPED_TRACE(written);
    const Graph read = read_graph(written, "file");
    ASSERT_EQ(write_graph(read), written);
    ASSERT_EQ(to_text(read), to_text(graph));
  }
}

TEST(TextForm, Version1ReadsWhole) {
  const std::string stored = contents_of(kHere / "version_1.graph");
  ASSERT_THAT(stored, HasSubstr("require"));
  EXPECT_EQ(reprinted(stored), stored);
}

TEST(TextForm, AnEditorsChangesReadTheSame) {
  const std::string stored = contents_of(kHere / "version_1.graph");
  for (const char* line_end : {"\r\n", "\n\n \t\n", "  # a remark\n"}) {
    EXPECT_EQ(reprinted("\xEF\xBB\xBF\n" + std::regex_replace(stored, std::regex("\n"), line_end)), stored);
  }
  EXPECT_EQ(reprinted(stored.substr(0, stored.size() - 1)), stored);
}

TEST(TextForm, AMistakeIsNamedWithItsLineAndColumn) {
  const std::string start = "fusile-graph 1\n\n%0 = cpu f32[4] input 0 strides [1]\n";
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {"%1 = cpu f33[4] exp %0", "4:10: expected a type, such as f32, but found 'f33[4]'"},
      {"%1 = cpu f32[4] exp %7", "4:22: expected the number of an earlier value"},
      {"%0 = cpu f32[4] exp %0", "4:2: expected a number that no other value has"},
      {"%1 = cpu f32[4 exp %0", "4:16: expected ',' or ']'"},
      {"%1 = cpu f32[s0] exp %0", "4:14: expected a size that has been declared"},
      {"  %1 = cpu f32[5] exp %0", "4:3: operand 0 has the sizes [4]"},
      {"%1 = cpu f32[4] add %0", "4:1: it takes 2 operands, not 1"},
      {"%1 = cpu f32[4] xor %0 %0", "4:1: xor is not defined on f32"},
      {"%1 = cuda:0 f32[4] exp %0", "4:1: operand 0 is opaque, or on another device"},
      {"%1 = cpu f32[4] view [d0 + 1] %0", "4:1: the index d0 + 1 leaves a dimension of 4"},
      {"%1 = cpu f32[4] view [d0 // 0] %0", "a divisor must be positive"},
      {"%1 = cpu f64[4] reinterpret [1] as [1] at 0 %0", "4:1: it reaches outside"},
      {"%1 = cpu i8[] constant 300", "4:24: expected a number that i8 can hold"},
      {"%1 = cpu f32[-1] constant 0", "4:1: the size -1 is negative"},
      {"%1 = cpu f32[4] input 0 strides [1]", "4:1: another input has that position"},
      {"output %0 in storage 0 strides [] at 0", "4:1: the sizes [4] need 1 strides"},
      {"operator \"open", "4:15: expected a closing quote"}};
  for (const auto& mistake : mistakes) {
    EXPECT_THAT([&] { reprinted(start + mistake.first); }, ThrowsMessage<Error>(HasSubstr(mistake.second)));
  }
  EXPECT_THAT([] { reprinted("fusile-graph 1\r# a remark\rsize"); }, ThrowsMessage<Error>(HasSubstr("LF or CRLF")));
  EXPECT_THAT([] { reprinted(""); }, ThrowsMessage<Error>(HasSubstr("file:1:1: expected 'fusile-graph'")));
  EXPECT_THAT([] { reprinted("fusile-graph 4"); }, ThrowsMessage<Error>(HasSubstr("version 4 is from a newer Fusile")));
}

TEST(TextForm, Version3ReadsWholeAndChecksItsAttention) {
  const std::string stored = contents_of(kHere / "version_3.graph");
  EXPECT_EQ(reprinted(stored), stored);
  for (const auto& [from, to, complaint] : std::vector<std::array<std::string, 3>>{
           {"%0 %1 %1 %2", "%0 %1 %0 %2", "operand 2 must have the sizes [6, 8]"},
           {"%0 %1 %1 %2", "%0 %1 %1", "the region's input 1 is not like that operand"},
           {"output %3 in storage 0 strides \\[\\]", "output %1 in storage 0 strides []", "must be the f32 score"}}) {
    const std::string edited = std::regex_replace(stored, std::regex(from), to);
    EXPECT_THAT([&] { reprinted(edited); }, ThrowsMessage<Error>(HasSubstr(complaint)));
  }
}

TEST(TextForm, ChainedViewsAndUpdatesGetTheCopiesThatFusionNeeds) {
  const std::string start = "fusile-graph 1\n%0 = cpu i64[4] input 0 strides [1]\n%1 = cpu i64[4] view [3 - d0] %0\n";
  EXPECT_THAT(reprinted(start + "%2 = cpu i64[4] view [3 - d0] %1\nupdate %0 with %2"),
              HasSubstr("%2 = cpu i64[4] copy %1"));
  const std::string scatter =
      start + "%2 = cpu i64[4] updates copy [4] at [0] along [0] %0 %1\n%3 = cpu i64[4] scatter %0 %2\n";
  EXPECT_THAT(reprinted(scatter + "update %0 with %3"), HasSubstr("%3 = cpu i64[4] copy %1"));
  EXPECT_THAT([&] { reprinted(scatter + "%4 = cpu i64[4] scatter %1 %2"); },
              ThrowsMessage<Error>(HasSubstr("right after")));
}

TEST(TextForm, ASignBindsTighterThanADivision) {
  const auto iota = [](const std::string& value) {
    return reprinted("fusile-graph 1\n%0 = cpu i64[9] iota " + value + "\noutput %0 in storage 0 strides [1] at 0");
  };
  for (const std::string operation : {"//2", "% 4", "*3//2"}) {
    EXPECT_EQ(iota("-d0" + operation), iota("-1*d0" + operation));
    EXPECT_EQ(iota("-d0" + operation), iota("(-d0)" + operation));
    EXPECT_NE(iota("-d0" + operation), iota("-(d0" + operation + ")"));
    EXPECT_EQ(iota("0 - d0" + operation), iota("-(d0" + operation + ")"));
  }
  EXPECT_EQ(iota("2*-d0"), iota("-2*d0"));
}

TEST(TextForm, AGraphThatDoesNothingIsRefused) {
  for (const std::string body : {"", "%0 = cpu f32[4] input 0 strides [1]\n%1 = cpu f32[4] neg %0\n"})
    EXPECT_THAT([&] { reprinted("fusile-graph 1\n" + body); }, ThrowsMessage<Error>(HasSubstr("no 'output'")));
}

TEST(TextForm, AMapIsCheckedBetweenItsCorners) {
  EXPECT_THAT(
      [] { reprinted("fusile-graph 1\n%0 = cpu f32[4] input 0 strides [1]\n%1 = cpu f32[101] view [d0 % 100] %0"); },
      ThrowsMessage<Error>(HasSubstr("leaves a dimension of 4")));
}

TEST(TextForm, WhatIsPastALimitIsRefused) {
  const std::string start = "fusile-graph 1\nsize s0 in [0, 9] like 1\nsize s1 in [0, 9] like 1\nrequire ";
  std::string power = "1";
  for (int i = 0; i < 60; ++i) power += "*(s0 + s1 + 1)";
  EXPECT_THAT([&] { reprinted(start + power); }, ThrowsMessage<Error>(HasSubstr("16384 parts")));
  EXPECT_THAT([&] { reprinted(start + std::string(100'000, '(')); },
              ThrowsMessage<Error>(HasSubstr("more than 64 deep")));
  EXPECT_THAT([] { reprinted(std::string(kMaxTextBytes + 1, '\n')); },
              ThrowsMessage<Error>(HasSubstr("larger than 16 MiB")));
}

}  // namespace
}  // namespace fusile
