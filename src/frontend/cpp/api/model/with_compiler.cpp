#include "compiler.h"
#include "export.h"

fusile::model::Compiler fusile::compiler_of_models() { return compile_exported; }
