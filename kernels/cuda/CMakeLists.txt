set(GRADBUS_CUDA_ARCHITECTURES all CACHE STRING
    "GPUs to make machine code for: a list such as 80;90, or all that nvcc knows from 75")

set(oldest 75)
set(architectures ${GRADBUS_CUDA_ARCHITECTURES})
if(architectures STREQUAL all)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" architectures "${known}")
endif()
foreach(architecture IN LISTS architectures)
  if(NOT architecture MATCHES "^[0-9]+$")
    message(FATAL_ERROR "GRADBUS_CUDA_ARCHITECTURES takes numbers such as 90, not ${architecture}")
  elseif(architecture GREATER_EQUAL oldest)
    list(APPEND codes sm_${architecture})
  endif()
endforeach()
if(NOT codes)
  message(FATAL_ERROR "GRADBUS_CUDA_ARCHITECTURES names no architecture from ${oldest} on")
endif()
list(REMOVE_DUPLICATES codes)
list(JOIN codes "," codes)

# The kernels need nothing newer than the oldest architecture, so one PTX serves them all.
set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -arch=compute_${oldest} -fmad=false)
if(GRADBUS_WERROR)
  list(APPEND nvcc -Werror=all-warnings)
endif()
set(shared_headers arithmetic.cuh device.cuh launch.h parameters.h reduce.cuh)

# Makes the library NAME_fatbin, which has the kernels of NAME.cu as the symbol of the same name.
# The other arguments are its own headers.
function(gradbus_fatbin name)
  add_custom_command(
    OUTPUT ${name}.ptx
    COMMAND ${nvcc} -std=c++17 -ftz=false -prec-div=true -I${PROJECT_SOURCE_DIR} -ptx
            ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cu -o ${name}.ptx
    DEPENDS ${name}.cu ${shared_headers} ${ARGN}
    VERBATIM)
  # The log has each kernel's use of registers and local memory, which a test reads.
  add_custom_command(
    OUTPUT ${name}.fatbin ${name}.log
    COMMAND sh -c "\"$@\" 2>${name}.log || { cat ${name}.log >&2; exit 1; }" sh
            ${nvcc} -code=${codes},compute_${oldest} -Xptxas=-v -Xfatbin=-compress-all
            -fatbin ${name}.ptx -o ${name}.fatbin
    DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/${name}.ptx
    COMMENT "Compiling the GPU kernels of ${name}.cu for ${codes}"
    VERBATIM)
  # This stays out of link-time optimisation, which does not see symbols that assembly defines.
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}_fatbin.c)
  configure_file(fatbin.c.in ${source} @ONLY)
  add_library(${name}_fatbin STATIC ${source} ${name}.fatbin)
  set_source_files_properties(${source} PROPERTIES OBJECT_DEPENDS
                              ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
  target_compile_options(${name}_fatbin PRIVATE -Wa,-I${CMAKE_CURRENT_BINARY_DIR})
  set_target_properties(${name}_fatbin PROPERTIES ARCHITECTURES ${codes})
endfunction()

gradbus_fatbin(reduce grid.cuh mean.cuh weighted_sum.cuh)
gradbus_fatbin(gate block.cuh gate.cuh gate_parameters.h nccl_gate.cuh ranks_engine.cuh)

gradbus_part(cuda_kernels kernels.c)
target_link_libraries(cuda_kernels PUBLIC base kernels PRIVATE reduce_fatbin)
