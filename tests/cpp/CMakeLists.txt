find_package(GTest REQUIRED)

# One executable per folder of tests, linked to the named libraries.
function(fusile_tests folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${folder}_tests ${sources})
  target_include_directories(${folder}_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${folder}_tests PRIVATE ${ARGN} GTest::gtest_main GTest::gmock)
  add_test(NAME ${folder} COMMAND ${folder}_tests)
  set_tests_properties(${folder} PROPERTIES ENVIRONMENT FUSILE_CACHE_MB=0)
endfunction()

fusile_tests(support fusile_support)
fusile_tests(index fusile_index)

# The oracle, and the random graphs that are checked against it.
file(GLOB reference_sources CONFIGURE_DEPENDS reference/*.cpp)
add_library(fusile_reference STATIC ${reference_sources})
target_include_directories(fusile_reference PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(fusile_reference PUBLIC fusile_graph)
fusile_tests(oracle fusile_reference)

fusile_tests(graph fusile_graph)
fusile_tests(text fusile_graph fusile_reference)
target_compile_definitions(text_tests PRIVATE FUSILE_TESTS_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")

fusile_tests(passes fusile_compile fusile_cpu)
fusile_tests(fuse fusile_lower)
fusile_tests(canonical fusile_lower fusile_cpu fusile_gpu fusile_reference)

fusile_tests(cpu fusile_testing fusile_reference)

add_subdirectory(gpu/emulator)
fusile_tests(gpu fusile_gpu_emulator fusile_testing fusile_reference)

fusile_tests(runtime fusile_compile fusile_testing)
# The runtime alone, with no compiler, which runs the programs that those tests save.
add_executable(run_saved runtime/player/main.cpp)
target_link_libraries(run_saved PRIVATE fusile_runtime)
add_dependencies(runtime_tests run_saved)
target_compile_definitions(runtime_tests PRIVATE FUSILE_RUN_SAVED="$<TARGET_FILE:run_saved>")

fusile_tests(autotune fusile_compile)
fusile_tests(programs fusile_reference fusile_autotune fusile_testing fusile_cpu fusile_gpu_emulator)
set_tests_properties(programs PROPERTIES COST 1000) # the longest, so it starts first

fusile_tests(model fusile_shared_runtime)
target_compile_definitions(model_tests PRIVATE FUSILE_TESTS_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")

fusile_tests(api fusile)
target_include_directories(api_tests PRIVATE ${PROJECT_SOURCE_DIR}/src) # to open the driver
add_test(NAME installed COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
                                "-DFLAGS=${CMAKE_CXX_FLAGS}" -P ${CMAKE_CURRENT_SOURCE_DIR}/installed.cmake)
set_tests_properties(installed PROPERTIES ENVIRONMENT FUSILE_CACHE_MB=0)
