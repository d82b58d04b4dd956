# The addon and the BPF objects. Run it through scripts/build.
cmake_minimum_required(VERSION 3.22)
project(veer CXX)

option(VEER_SANITIZE "Build the addon alone, with ASan and UBSan" OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(WARNINGS -Wall -Wextra -Werror)

find_library(LIBBPF bpf)
if(NOT LIBBPF)
  message(FATAL_ERROR "libbpf is missing; install libbpf-dev 1.1 or later, or run scripts/setup")
endif()
# cmake-js brings the Node-API headers, but not libuv's. A Node.js with a shared libuv has them one level up.
find_path(NODE_HEADERS uv.h HINTS "${NODE_PREFIX}/include/node" "${NODE_PREFIX}/include")
if(NOT NODE_HEADERS)
  message(FATAL_ERROR "uv.h is not in ${NODE_PREFIX}/include/node; install Node.js's headers or libuv1-dev")
endif()

file(GLOB ADDON_SOURCES CONFIGURE_DEPENDS native/*.cc)
add_library(veer MODULE ${ADDON_SOURCES})
# One translation unit, because napi.h takes longer to compile than any source file.
set_target_properties(veer PROPERTIES PREFIX "" SUFFIX .node LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}"
                                      UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(veer SYSTEM PRIVATE "${NODE_HEADERS}" ${CMAKE_JS_INC})
target_compile_definitions(veer PRIVATE NAPI_VERSION=8 NAPI_CPP_EXCEPTIONS)
target_compile_options(veer PRIVATE ${WARNINGS})
target_link_libraries(veer PRIVATE "${LIBBPF}")
# libuv calls back into the addon after a worker thread has unloaded it.
target_link_options(veer PRIVATE -Wl,-z,nodelete)

if(VEER_SANITIZE)
  target_compile_options(veer PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all -O0 -g1)
  target_link_options(veer PRIVATE -fsanitize=address,undefined)
  return()
endif()
# The time goes to system calls, so a higher level would only slow the build.
target_compile_options(veer PRIVATE -O1)

if(NOT BPF_CLANG OR NOT BPF_STRIP)
  message(FATAL_ERROR "clang or llvm-strip is missing; install clang and llvm 16 or later, or run scripts/setup")
endif()
# With -target bpf, clang does not search the directory where Debian keeps asm/types.h.
set(BPF_FLAGS -target bpf -mcpu=v3 -O2 -g -Wall -Werror "-I${CMAKE_SOURCE_DIR}/bpf"
              -idirafter "/usr/include/${CMAKE_LIBRARY_ARCHITECTURE}" "-ffile-prefix-map=${CMAKE_SOURCE_DIR}/=")
# For scripts/generate-layout.js and scripts/lint: the compiler and its flags, one a line.
list(JOIN BPF_FLAGS "\n" BPF_FLAG_LINES)
file(WRITE "${CMAKE_BINARY_DIR}/bpf-compiler.txt" "${BPF_CLANG}\n${BPF_FLAG_LINES}\n")

# Compiles each NAME.bpf.c that matches into DIRECTORY/NAME.bpf.o, with BTF and without DWARF.
function(add_bpf_objects target pattern directory)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${pattern}")
  set(objects)
  foreach(source IN LISTS sources)
    get_filename_component(name "${source}" NAME_WLE)
    set(object "${directory}/${name}.o")
    set(depfile "${CMAKE_BINARY_DIR}/${target}-${name}.d")
    add_custom_command(
      OUTPUT "${object}"
      COMMAND "${CMAKE_COMMAND}" -E make_directory "${directory}"
      COMMAND "${BPF_CLANG}" ${BPF_FLAGS} -MD -MF "${depfile}" -c "${source}" -o "${object}"
      COMMAND "${BPF_STRIP}" --strip-debug "${object}"
      DEPENDS "${source}"
      DEPFILE "${depfile}"
      COMMENT "Building BPF object ${name}.o"
      VERBATIM)
    list(APPEND objects "${object}")
  endforeach()
  add_custom_target(${target} ALL DEPENDS ${objects})
endfunction()

add_bpf_objects(bpf bpf/*.bpf.c "${CMAKE_SOURCE_DIR}/dist/bpf")
add_bpf_objects(test-bpf test/*.bpf.c "${CMAKE_SOURCE_DIR}/out/test-bpf")
add_bpf_objects(bench-bpf bench/*.bpf.c "${CMAKE_SOURCE_DIR}/out/bench-bpf")
