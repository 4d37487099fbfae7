// The `fusile` command of a C++ installation. The Python package has its own, in python/fusile/_cli.py.

#include "cli/cli.h"

int main(int count, char** words) {
  return fusile::cli::main({words + 1, words + count}, "not needed by this command");
}
