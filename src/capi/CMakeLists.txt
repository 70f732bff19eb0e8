# The objects stand apart so that tests can link them beside the layers, and inject faults.
add_library(nybble_capi OBJECT nybble.cpp)
target_include_directories(nybble_capi PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(nybble_capi PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
target_link_libraries(nybble_capi PUBLIC nybble_embed PRIVATE nybble_compile_flags)

add_library(nybble_library SHARED)
target_link_libraries(nybble_library PRIVATE nybble_capi)
target_include_directories(nybble_library INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
# The host may have a CUDA runtime of its own, which must not meet ours.
target_link_options(nybble_library PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(nybble_library PROPERTIES
  OUTPUT_NAME nybble EXPORT_NAME nybble VERSION ${PROJECT_VERSION} SOVERSION 0
  PUBLIC_HEADER ${CMAKE_CURRENT_SOURCE_DIR}/nybble.h
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
