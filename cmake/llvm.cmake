# Defines fusile_llvm: the parts of the distribution's LLVM that the CPU back end needs, linked statically and hidden, so
# that they can share a process with another copy of LLVM. The newest knows the most CPUs; set LLVM_CONFIG to choose.
set(llvm_oldest 14)
foreach(version RANGE 30 ${llvm_oldest} -1)
  list(APPEND llvm_config_names llvm-config-${version})
endforeach()
list(APPEND llvm_config_names llvm-config)

# llvm-config also comes without the headers and static libraries, which are in another package.
function(is_usable_llvm result program)
  execute_process(COMMAND ${program} --version OUTPUT_VARIABLE version OUTPUT_STRIP_TRAILING_WHITESPACE)
  execute_process(COMMAND ${program} --link-static --libfiles passes RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed OR version VERSION_LESS llvm_oldest)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_program(LLVM_CONFIG NAMES ${llvm_config_names} VALIDATOR is_usable_llvm)
if(NOT LLVM_CONFIG)
  message(FATAL_ERROR "Fusile needs LLVM ${llvm_oldest} or newer with its static libraries. Install llvm-dev "
                      "(Debian, Ubuntu) or llvm-devel and llvm-static (Fedora), or set LLVM_CONFIG.")
endif()

function(ask_llvm_config result)
  execute_process(COMMAND ${LLVM_CONFIG} --link-static ${ARGN} OUTPUT_VARIABLE answer COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(answer UNIX_COMMAND "${answer}")
  set(${result} ${answer} PARENT_SCOPE)
endfunction()

set(llvm_components x86codegen aarch64codegen passes irreader)
ask_llvm_config(llvm_headers --includedir)
ask_llvm_config(llvm_libraries --libfiles ${llvm_components})
ask_llvm_config(llvm_system_libraries --system-libs ${llvm_components})
# LLVM names these, but the parts used here never call them, and llvm-dev does not always install them.
list(FILTER llvm_system_libraries EXCLUDE REGEX "z3|xml2")
if(CMAKE_CROSSCOMPILING)
  # This machine's headers serve the other's shared library of the same version.
  ask_llvm_config(llvm_version --version)
  string(REGEX MATCH "^[0-9]+" llvm_version ${llvm_version})
  find_library(LLVM_SHARED LLVM-${llvm_version} REQUIRED)
  set(llvm_libraries ${LLVM_SHARED})
  set(llvm_system_libraries -Wl,--allow-shlib-undefined)
endif()

add_library(fusile_llvm INTERFACE)
target_include_directories(fusile_llvm SYSTEM INTERFACE ${llvm_headers})
target_link_libraries(fusile_llvm INTERFACE ${llvm_libraries} ${llvm_system_libraries})
target_link_options(fusile_llvm INTERFACE LINKER:--gc-sections,--exclude-libs,ALL,--as-needed)
