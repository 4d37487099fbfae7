#include "compiler.h"

fusile::model::Compiler fusile::compiler_of_models() { return {}; }
