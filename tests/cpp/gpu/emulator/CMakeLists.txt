add_library(fusile_gpu_emulator STATIC emulator.cpp scheduler.cpp)
target_include_directories(fusile_gpu_emulator PUBLIC ${PROJECT_SOURCE_DIR}/tests/cpp)
target_link_libraries(fusile_gpu_emulator PUBLIC fusile_gpu)

# Kernels get the sanitizers that the tests have. A misaligned access always traps, as it does on a GPU.
string(REGEX MATCHALL "-f(no-)?sanitize[^ ]*" sanitizers "${CMAKE_CXX_FLAGS}")
if(NOT sanitizers)
  set(sanitizers -fsanitize=alignment -fsanitize-undefined-trap-on-error)
endif()
list(JOIN sanitizers " " sanitizers)
set(command "'${CMAKE_CXX_COMPILER}' -std=c++20 -w -shared -fPIC -ffp-contract=off -fno-strict-aliasing ${sanitizers}")
target_compile_definitions(fusile_gpu_emulator PRIVATE
  FUSILE_EMULATOR_COMMAND="${command} -include '${CMAKE_CURRENT_SOURCE_DIR}/device.h'")
