set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME kernel_machine_code
         COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.py
                 $<TARGET_PROPERTY:reduce_fatbin,BINARY_DIR>
                 $<TARGET_PROPERTY:reduce_fatbin,ARCHITECTURES>)

add_executable(test_gpu_kernels test_kernels.c)
target_link_libraries(test_gpu_kernels PRIVATE cuda_kernels reference PkgConfig::CMOCKA)
add_test(NAME gpu_kernels COMMAND test_gpu_kernels)
set_tests_properties(gpu_kernels PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77
                     ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:cudasim>)

# The link only names libcuda.so.1. Which one runs is up to the library path.
add_library(gpu_fixture STATIC fixture.c gpu_checker.c)
target_link_libraries(gpu_fixture PUBLIC harness CUDA::cuda_driver PkgConfig::CMOCKA)

function(gradbus_gpu_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77
                       ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:cudasim>)
endfunction()

foreach(name accumulator collectives engines failure graphs hold memory nccl_engine nodes streams
             training transfers)
  add_executable(test_gpu_${name} test_${name}.c)
  target_link_libraries(test_gpu_${name} PRIVATE gpu_fixture)
  add_dependencies(test_gpu_${name} cudasim)
  gradbus_gpu_test(gpu_${name} test_gpu_${name})
endforeach()

# The same results and the same errors, when the ranks' own kernels do the work.
foreach(name collectives failure hold streams training)
  gradbus_gpu_test(gpu_${name}_by_ranks ${CMAKE_COMMAND} -E env GRADBUS_GPU_ENGINE=ranks
                   $<TARGET_FILE:test_gpu_${name}>)
endforeach()

if(TARGET ncclsim)
  foreach(name collectives engines failure graphs hold nccl_engine nodes streams training transfers)
    add_dependencies(test_gpu_${name} ncclsim)
  endforeach()
  foreach(name collectives failure graphs hold)
    gradbus_gpu_test(gpu_${name}_by_nccl ${CMAKE_COMMAND} -E env GRADBUS_GPU_ENGINE=nccl
                     $<TARGET_FILE:test_gpu_${name}>)
  endforeach()

  foreach(name nccl_graphs nccl_groups)
    add_executable(test_${name} test_${name}.c)
    target_include_directories(test_${name} SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    target_link_libraries(test_${name} PRIVATE gpu_fixture gradbus_nccl)
    add_dependencies(test_${name} cudasim)
    gradbus_gpu_test(gpu_${name} test_${name})
  endforeach()
else()
  gradbus_skipped_test(gpu_nccl_graphs "the NCCL shim's test needs nccl.h")
  gradbus_skipped_test(gpu_nccl_groups "the NCCL shim's test needs nccl.h")
endif()

# Without either kind of wait, the product must give a wrong result that the tests notice.
foreach(wait cuStreamWaitValue32 cuStreamWaitEvent)
  gradbus_gpu_test(gpu_fails_without_${wait} ${CMAKE_COMMAND} -E env CUDASIM_SKIP=${wait}
                   $<TARGET_FILE:test_gpu_collectives> small_results*)
  set_tests_properties(gpu_fails_without_${wait} PROPERTIES PASS_REGULAR_EXPRESSION
                       "is wrong on rank|collective_checker.c:[0-9]+: (is_guard|element)")
endforeach()
