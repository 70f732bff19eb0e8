cmake_minimum_required(VERSION 3.22)
project(nybble VERSION 0.1.0 DESCRIPTION "An engine for low-bit language models" LANGUAGES NONE)

option(NYBBLE_NATIVE "Build only the kernels that this machine runs; scripts/build turns it on" OFF)
set(NYBBLE_CUDA AUTO CACHE STRING
  "Build the CUDA back end if nvcc is found: ON, OFF, WITH_GPU (if this machine has one), or AUTO, which NYBBLE_NATIVE decides")
set(NYBBLE_CUDA_ARCHITECTURES "" CACHE STRING
  "Cards beside Hopper that get machine code, such as 80,100,120; by default 80 and this machine's. The driver compiles for others at their first start")
option(NYBBLE_STATIC_CXX "Link the C++ runtime and fmt in, as a portable wheel must" OFF)
option(NYBBLE_OPENCL "Build the OpenCL back end if its headers are found" ON)
option(NYBBLE_PYTHON "Build the Python module" OFF)
option(NYBBLE_FUZZ "Build the fuzzers, which needs Clang" OFF)
option(NYBBLE_TESTS "Build the tests" OFF)
option(NYBBLE_WERROR "Treat warnings as errors" OFF)
# Most of a small file's time goes into the headers that it shares with its neighbours.
option(CMAKE_UNITY_BUILD "Compile the files of a layer in batches" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 20 CACHE STRING "Files in such a batch; 0 for all")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The same objects make the program, the C library and the Python module.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(CCACHE ccache)
if(CCACHE)
  # With relative paths in its keys, ccache serves one checkout from another's objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)

add_subdirectory(src)
include(cmake/Install.cmake)
if(NYBBLE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
