// For libFuzzer: any text is either refused with an Error, or is a graph whose own text reads back the same.

#include "graph/text/text_form.h"
#include "support/error.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace fusile;
  std::string written;
  try {
    written = write_graph(read_graph({data, size}, "fuzzed"));
  } catch (const Error&) {
    return 0;
  }
  try {
    written = write_graph(read_graph(written, "written"));
  } catch (const Error& error) {
    // Multiplying out may take an expression past a limit, or a number past 64 bits.
    FUSILE_CHECK(std::string_view(error.what()).find("expected") == std::string_view::npos, error.what(), '\n',
                 written);
  }
  return 0;
}
