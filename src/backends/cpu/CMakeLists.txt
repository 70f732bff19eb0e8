nybble_layer(cpu
  SOURCES amx.cpp amx_linear.cpp amx_self_test.cpp attention.cpp backend.cpp bf16_linear.cpp ceilings.cpp
          delta_net.cpp elementwise.cpp float_linear.cpp input_stage.cpp int8_linear.cpp kernels.cpp lora.cpp
          packing.cpp recurrences.cpp sampler.cpp simd.cpp sparse_attention.cpp workspace.cpp
  USES nybble_ops
  PRIVATE_USES nybble_reference hwy::hwy)
set_target_properties(nybble_cpu PROPERTIES UNITY_BUILD OFF)  # a file of kernels includes itself for each target
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Highway turns this on by a pragma, which GCC does not apply to implicit constructors. No kernel uses its instructions.
  target_compile_options(nybble_cpu PRIVATE -march=armv8-a+crypto)
endif()
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  # With a check at each access, all targets would take over ten minutes to compile. They share their source.
  target_compile_definitions(nybble_cpu PRIVATE NYBBLE_X86_TARGETS=HWY_AVX2)
elseif(NYBBLE_NATIVE AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" AND NOT CMAKE_CROSSCOMPILING)
  # Highway is asked, as the program will ask it. The answer is not kept, since a build folder may move to another CPU.
  include(CheckCXXSourceRuns)
  set(CMAKE_REQUIRED_LIBRARIES hwy::hwy)
  set(CMAKE_REQUIRED_QUIET ON)
  foreach(target HWY_AVX3 HWY_AVX2 HWY_SSE4)
    unset(NYBBLE_RUNS_TARGET CACHE)
    check_cxx_source_runs("#include <hwy/targets.h>\nint main() { return (hwy::SupportedTargets() & ${target}) == 0; }"
                          NYBBLE_RUNS_TARGET)
    if(NYBBLE_RUNS_TARGET)
      target_compile_definitions(nybble_cpu PRIVATE NYBBLE_X86_TARGETS=${target})
      break()
    endif()
  endforeach()
endif()
