# libfusile, which is the runtime with the compiler, and the fusile command.
file(GLOB api_sources CONFIGURE_DEPENDS ${api}/*.cpp)
fusile_shared_library(fusile fusile ${api_sources} ${api}/model/with_compiler.cpp)
target_link_libraries(fusile PRIVATE fusile_cpp fusile_aten)

add_executable(fusile_command ${PROJECT_SOURCE_DIR}/src/main.cpp)
target_link_libraries(fusile_command PRIVATE fusile_cli)
set_target_properties(fusile_command PROPERTIES OUTPUT_NAME fusile)
install(TARGETS fusile_command)
