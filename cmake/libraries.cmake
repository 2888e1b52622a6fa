# The kernel libraries. Each is the same sources; the include path picks the tile and the platform.

if(NOT architectures AND NOT VOLTUR_HOST)
  return()
endif()

set(ffi ${PROJECT_SOURCE_DIR}/ffi)
set(handlers handler staging append attention attention_prepare gemm matmul mhc norm paged
             quantized resident_a single_gemm)
list(TRANSFORM handlers REPLACE ".+" "${ffi}/\\0.cc" OUTPUT_VARIABLE handler_sources)
set(kernels paged/prefill paged/decoding paged/gather paged/append paged/combine
            attention/bwd_dkv attention/bwd_dq attention/fwd_narrow attention/fwd_wide attention/small
            attention/bwd_dbias attention/prepare common/device norm/forward norm/backward
            gemm/resident_a/linear gemm/resident_a/transition gemm/resident_a/triangle_output
            gemm/gated gemm/gated_backward gemm/morpho gemm/outer_update
            matmul/quantized matmul/restore matmul/scale matmul/shallow matmul/streaming
            mhc/direct_projection mhc/gates mhc/mix mhc/projection mhc/projection_backward)
set(warnings -Wall -Wextra -Wno-unknown-pragmas)

# A library works on the jax whose headers it was built with and on all later ones, so the build
# requirement is an old jaxlib.
set(ffi_include ${VOLTUR_FFI_INCLUDE})
if(NOT ffi_include)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(ffi_include ${jaxlib}/include)
endif()

function(add_handlers target platform_dir)
  add_library(${target} OBJECT ${handler_sources} ${ARGN})
  target_include_directories(${target} PUBLIC ${ffi} ${platform_dir})
  target_include_directories(${target} SYSTEM PRIVATE ${ffi_include})
  target_compile_options(${target} PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${warnings};-O2>")
endfunction()

function(add_kernel_library name sm handlers)
  string(REPLACE "-" "_" target voltur_${name})
  add_library(${target} MODULE ${ffi}/library.cc ${ARGN})
  target_link_libraries(${target} PRIVATE ${handlers})
  target_include_directories(${target} PRIVATE ${ffi}/cuda/arch/sm${sm})
  target_compile_definitions(${target} PRIVATE VOLTUR_ARCHITECTURE=${sm}
    "$<$<COMPILE_LANGUAGE:CXX>:VOLTUR_IMPLEMENTATION=\"${name}\";VOLTUR_VERSION=\"${SKBUILD_PROJECT_VERSION_FULL}\">")
  target_link_options(${target} PRIVATE LINKER:--version-script=${ffi}/exports.map)
  if(NOT VOLTUR_SANITIZE)  # a kernel that is missing from `kernels` then fails here, not on loading
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION ${VOLTUR_LIBRARY_DIR})
endfunction()

if(architectures)
  add_handlers(cuda_handlers ${ffi}/cuda/arch ${ffi}/exports.cc)
  list(TRANSFORM kernels REPLACE ".+" "${ffi}/cuda/\\0.cu" OUTPUT_VARIABLE cuda_sources)
  # Machine code for the planned cards, and PTX for any newer one.
  set(code_70 sm_70)
  set(code_75 sm_75)
  set(code_80 sm_80,sm_90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
    set(code_80 sm_80)
  endif()
  foreach(sm ${architectures})
    add_kernel_library(sm${sm} ${sm} cuda_handlers ${cuda_sources})
    # CMake's own flags would make PTX anew for each kind of machine code.
    set_target_properties(voltur_sm${sm} PROPERTIES CUDA_ARCHITECTURES OFF)
    # nvcc's own compression makes the wheels larger, or else needs a driver for CUDA 12.4.
    set(flags -arch=compute_${sm} -code=${code_${sm}},compute_${sm} --no-compress
              --expt-relaxed-constexpr -Wno-deprecated-gpu-targets)
    target_compile_options(voltur_sm${sm} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
    target_link_options(voltur_sm${sm} PRIVATE ${static_runtime})
    if(VOLTUR_HOST)  # a developer's build
      add_executable(replay_sm${sm} EXCLUDE_FROM_ALL tests/replay/replay.cc
                     $<TARGET_OBJECTS:voltur_sm${sm}>)
      set_source_files_properties(tests/replay/replay.cc PROPERTIES LANGUAGE CUDA)
      target_compile_options(replay_sm${sm} PRIVATE -Wno-deprecated-gpu-targets)
      target_link_libraries(replay_sm${sm} PRIVATE cuda_handlers)
      target_link_options(replay_sm${sm} PRIVATE ${static_runtime} -s)
    endif()
  endforeach()
endif()

if(VOLTUR_HOST)
  string(REGEX MATCHALL "70|75|80" host_architectures "${VOLTUR_HOST}")
  if(NOT host_architectures)
    set(host_architectures 70 75 80)
  endif()
  add_library(host_machine OBJECT ${ffi}/host/machine.cc ${ffi}/host/meter.cc ${ffi}/host/tensor.cc)
  target_include_directories(host_machine PRIVATE ${ffi})
  target_compile_options(host_machine PRIVATE ${warnings} -O2)
  target_link_libraries(host_machine PUBLIC ${CMAKE_DL_LIBS})
  add_handlers(host_handlers ${ffi}/host ${ffi}/exports.cc)
  # Fibers do not keep the sanitizer's stand-in stacks, on which it looks for use after return.
  set(for_sanitizer --param=asan-use-after-return=0 -g1)
  if(VOLTUR_SANITIZE)
    target_compile_options(host_machine PRIVATE -fsanitize=address ${for_sanitizer})
    target_compile_options(host_handlers PUBLIC -fsanitize=address ${for_sanitizer})
    target_link_options(host_handlers PUBLIC -fsanitize=address)
  else()
    target_link_options(host_handlers PUBLIC ${static_runtime})
  endif()

  # For misuse.cc. The machine checks each access of a kernel, and the sanitizer those of a handler.
  add_handlers(sanitized_handlers ${ffi}/host)
  set_target_properties(sanitized_handlers PROPERTIES EXCLUDE_FROM_ALL ON)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(sanitized_handlers PUBLIC ${sanitizers} ${for_sanitizer} -D_GLIBCXX_ASSERTIONS)
  target_link_options(sanitized_handlers PUBLIC ${sanitizers} -static-libasan -static-libubsan)

  # CMake gives a file one language, so each kernel reaches the C++ compiler through a stub.
  set(host_sources "")
  foreach(kernel ${kernels})
    set(stub ${PROJECT_BINARY_DIR}/host/${kernel}.cc)
    file(CONFIGURE OUTPUT ${stub} CONTENT "#include \"cuda/${kernel}.cu\"\n")
    list(APPEND host_sources ${stub})
  endforeach()
  foreach(sm ${host_architectures})
    add_kernel_library(sm${sm}-host ${sm} host_handlers ${host_sources})
    target_link_libraries(voltur_sm${sm}_host PRIVATE host_machine)
    add_executable(misuse_sm${sm} EXCLUDE_FROM_ALL tests/replay/misuse.cc
                   $<TARGET_OBJECTS:voltur_sm${sm}_host>)
    target_link_libraries(misuse_sm${sm} PRIVATE sanitized_handlers host_machine)
  endforeach()
endif()
