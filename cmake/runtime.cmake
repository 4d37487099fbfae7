# libfusile_runtime, which runs exported models, with the headers and the package for find_package(Fusile).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# A static minizip comes first, so that a machine which only runs models needs nothing but zlib.
find_package(ZLIB REQUIRED)
find_path(JSON_HEADERS nlohmann/json.hpp)
find_path(MINIZIP_HEADERS minizip/unzip.h)
find_library(MINIZIP_LIBRARY NAMES libminizip.a minizip)
if(NOT JSON_HEADERS OR NOT MINIZIP_HEADERS OR NOT MINIZIP_LIBRARY)
  message(FATAL_ERROR "Fusile needs nlohmann/json and minizip. On Debian and Ubuntu, install nlohmann-json3-dev and "
                      "libminizip-dev.")
endif()
target_include_directories(fusile_model SYSTEM PRIVATE ${JSON_HEADERS} ${MINIZIP_HEADERS})
target_link_libraries(fusile_model PRIVATE ${MINIZIP_LIBRARY} ZLIB::ZLIB)

set(api ${PROJECT_SOURCE_DIR}/src/frontend/cpp/api)
function(fusile_shared_library target name)
  add_library(${target} SHARED ${ARGN} ${api}/model/model.cpp)
  add_library(Fusile::${name} ALIAS ${target})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_features(${target} PUBLIC cxx_std_20)
  # Its threads outlive any call, so it must never be unloaded.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete,--gc-sections,--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} VERSION ${PROJECT_VERSION}
                                             SOVERSION ${PROJECT_VERSION_MAJOR})
  install(TARGETS ${target} EXPORT Fusile)
endfunction()

fusile_shared_library(fusile_shared_runtime runtime ${api}/model/without_compiler.cpp)
target_link_libraries(fusile_shared_runtime PRIVATE fusile_model)
set_target_properties(fusile_shared_runtime PROPERTIES OUTPUT_NAME fusile_runtime)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Fusile)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/fusile TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE ${PROJECT_SOURCE_DIR}/THIRD_PARTY_NOTICES TYPE DOC)
install(EXPORT Fusile NAMESPACE Fusile:: FILE FusileConfig.cmake DESTINATION ${package})
write_basic_package_version_file(FusileConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/FusileConfigVersion.cmake DESTINATION ${package})
