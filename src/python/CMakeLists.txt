# The stable ABI is taken only where a wheel asks for it.
nanobind_add_module(nybble_python STABLE_ABI NB_SUPPRESS_WARNINGS arrays.cpp engine.cpp module.cpp ops.cpp)
target_compile_definitions(nybble_python PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
target_link_libraries(nybble_python PRIVATE nybble_embed nybble_compile_flags)
# PyTorch has a CUDA runtime of its own, which must not meet ours.
target_link_options(nybble_python PRIVATE LINKER:--exclude-libs,ALL)

# The build folder gets a whole package, for PYTHONPATH.
set(package ${PROJECT_BINARY_DIR}/python/nybble)
set_target_properties(nybble_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/lora ${package}/utils)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/nybble nybble/*.py)
foreach(module ${modules})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/nybble/${module} ${package}/${module} SYMBOLIC)
endforeach()
