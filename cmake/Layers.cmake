# Options of everything that we compile. Multiplies and adds are fused only where the code says so: a compiler that fused some
# tile shapes and not others would make results depend on the batch.
add_library(nybble_compile_flags INTERFACE)
set(host_flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-sign-compare -ffp-contract=off)
# Batches name their files in full, and a checkout's place in __FILE__ would keep ccache from serving another.
list(APPEND host_flags -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(NYBBLE_WERROR)
  list(APPEND host_flags -Werror)
endif()
target_compile_options(nybble_compile_flags INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")

# nybble_layer(NAME SOURCES ... USES ... PRIVATE_USES ...) makes the library nybble_NAME from the current folder.
# src/ is on no include path. Each layer exports a link to its own folder alone, so an include of a layer that is
# not under USES fails to compile.
function(nybble_layer name)
  cmake_parse_arguments(layer "" "" "SOURCES;USES;PRIVATE_USES" ${ARGN})
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR})
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  get_filename_component(parent ${root}/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${folder} SYMBOLIC)

  add_library(nybble_${name} STATIC ${layer_SOURCES})
  target_include_directories(nybble_${name} PUBLIC ${root})
  target_link_libraries(nybble_${name} PUBLIC ${layer_USES} PRIVATE nybble_compile_flags ${layer_PRIVATE_USES})
  # Kernels parse nothing, and their tests would crawl under the fuzzer's counters.
  if(NYBBLE_FUZZ AND NOT folder MATCHES "^(backends|formats|engine)")
    target_compile_options(nybble_${name} PRIVATE -fsanitize=fuzzer-no-link)
  endif()
endfunction()

# nybble_embed_file(TARGET NAME.EXT) lets the target's sources include NAME.inc, which is the file as a string literal.
function(nybble_embed_file target file)
  get_filename_component(name ${file} NAME_WE)
  file(READ ${file} text)
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
