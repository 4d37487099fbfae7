# The Python extension.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/frontend/torch/*.cpp)
nanobind_add_module(_fusile STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_fusile PRIVATE src)
target_compile_definitions(_fusile PRIVATE FUSILE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_fusile PRIVATE fusile_cli fusile_aten fusile_testing)
# Where pip puts cuBLAS and NVRTC, which nothing else has loaded in a process without PyTorch.
set(nvidia cu13 cublas cuda_nvrtc)
list(TRANSFORM nvidia REPLACE ".+" "$ORIGIN/../nvidia/\\0/lib")
set_target_properties(_fusile PROPERTIES INSTALL_RPATH "${nvidia}")
install(TARGETS _fusile LIBRARY DESTINATION fusile COMPONENT python EXCLUDE_FROM_ALL)

# For development, python/ in the build folder is an importable package, entry point included.
set(site ${PROJECT_BINARY_DIR}/python)
set_target_properties(_fusile PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${site}/fusile)
file(MAKE_DIRECTORY ${site}/fusile)
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/python ${PROJECT_SOURCE_DIR}/python/fusile/*)
list(FILTER files EXCLUDE REGEX __pycache__)
foreach(file IN LISTS files)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/${file} ${site}/${file} SYMBOLIC)
endforeach()
file(WRITE ${site}/fusile.dist-info/METADATA "Metadata-Version: 2.1\nName: fusile\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${site}/fusile.dist-info/entry_points.txt "[torch_dynamo_backends]\nfusile = fusile._backend:backend\n")
