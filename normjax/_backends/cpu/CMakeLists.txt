cmake_minimum_required(VERSION 3.19)
project(normjax_cpu LANGUAGES NONE)

set(PACKAGE_DIR normjax/_backends/cpu)

# The package works without its kernels, so a missing compiler leaves a note for `normjax info`.
macro(skip_kernels reason)
  message(WARNING "normjax will run on XLA alone: ${reason}")
  file(WRITE ${CMAKE_BINARY_DIR}/not_built.txt "${reason}")
  install(FILES ${CMAKE_BINARY_DIR}/not_built.txt DESTINATION ${PACKAGE_DIR})
  return()
endmacro()

# In a process of its own, since CMake stops at a broken compiler or a CXX that names none.
file(WRITE ${CMAKE_BINARY_DIR}/probe/CMakeLists.txt
  "cmake_minimum_required(VERSION 3.19)\nproject(probe LANGUAGES CXX)\n")
set(PROBE_OPTIONS -G ${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM})
if(CMAKE_CXX_COMPILER)
  list(APPEND PROBE_OPTIONS -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})
endif()
execute_process(
  COMMAND ${CMAKE_COMMAND} ${PROBE_OPTIONS} -S probe -B probe/build
  WORKING_DIRECTORY ${CMAKE_BINARY_DIR} RESULT_VARIABLE PROBE_FAILED OUTPUT_QUIET ERROR_QUIET)
if(PROBE_FAILED)
  skip_kernels("no working C++ compiler was found at install time")
endif()
enable_language(CXX)
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  skip_kernels("the kernels need GCC or Clang on Linux or macOS, not ${CMAKE_CXX_COMPILER_ID}")
endif()

if(NOT XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(XLA_INCLUDE_DIR ${JAXLIB_DIR}/include)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# Contraction stays off, so that the backward pass recomputes the forward pass's very bits.
add_compile_options(-Wall -Wno-psabi -ffp-contract=off -fno-math-errno -fno-trapping-math)

add_library(normjax_cpu MODULE src/handlers.cc src/workers.cc)
set_target_properties(normjax_cpu PROPERTIES PREFIX "lib" SUFFIX ".so")
set_target_properties(normjax_cpu PROPERTIES UNITY_BUILD ON)  # reads XLA's headers once
target_include_directories(normjax_cpu SYSTEM PRIVATE ${XLA_INCLUDE_DIR})

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # The loops are written in vectors, so -O2 would only take longer. Of its options, these vectorize
  # the arithmetic between the loops, and add the `vzeroupper` that Intel's processors need.
  set(KERNEL_OPTIONS -O1 -fstrict-aliasing -ftree-loop-vectorize -fexpensive-optimizations)
endif()

function(add_variant name)
  add_library(${name} OBJECT src/kernels.cc)
  target_compile_definitions(${name} PRIVATE NORMJAX_VARIANT=${name})
  target_compile_options(${name} PRIVATE ${KERNEL_OPTIONS} ${ARGN})
  target_link_libraries(normjax_cpu PRIVATE ${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # jaxlib itself needs more than this. GCC 12 crashes on 64-bit masks with less.
  add_variant(baseline -msse4.2)
  add_variant(avx2 -mavx2 -mfma -mf16c)
  add_variant(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
else()
  add_variant(baseline)
endif()

install(TARGETS normjax_cpu DESTINATION ${PACKAGE_DIR})
