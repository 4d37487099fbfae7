# What C++ programs use: libfusile, its headers and its package for find_package(Fusile), and the fusile command.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(GLOB api_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/frontend/cpp/api/*.cpp)
add_library(fusile SHARED ${api_sources})
add_library(Fusile::fusile ALIAS fusile)
target_link_libraries(fusile PRIVATE fusile_cpp fusile_aten)
target_include_directories(fusile PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(fusile PUBLIC cxx_std_20)
# Its threads outlive any call, so it must never be unloaded.
target_link_options(fusile PRIVATE LINKER:-z,nodelete)
set_target_properties(fusile PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

add_executable(fusile_command ${PROJECT_SOURCE_DIR}/src/main.cpp)
target_link_libraries(fusile_command PRIVATE fusile_cli)
set_target_properties(fusile_command PROPERTIES OUTPUT_NAME fusile)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Fusile)
install(TARGETS fusile EXPORT Fusile)
install(TARGETS fusile_command)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/fusile TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE ${PROJECT_SOURCE_DIR}/THIRD_PARTY_NOTICES TYPE DOC)
install(EXPORT Fusile NAMESPACE Fusile:: FILE FusileConfig.cmake DESTINATION ${package})
write_basic_package_version_file(FusileConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/FusileConfigVersion.cmake DESTINATION ${package})
