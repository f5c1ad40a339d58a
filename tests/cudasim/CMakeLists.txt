enable_language(CXX)
get_directory_property(options COMPILE_OPTIONS)
list(TRANSFORM options REPLACE "^-W(strict|missing)-prototypes$" "$<$<COMPILE_LANGUAGE:C>:\\0>")
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}")

add_library(cudasim SHARED access.c allocation.c call.c callback.c capture.c context.c copy.c
            device.c error_names.c event.c extension.c graph.c handle.c host.c ipc.c kernels.cc
            memory.c module.c pointer.c queue.c settings.c space.c stream.c value.c violation.c
            virtual.c)
set_source_files_properties(kernels.cc PROPERTIES COMPILE_OPTIONS
                            "-std=gnu++17;-O2;-fno-exceptions;-fno-rtti")
# A kernel reads thread-local state at every access.
target_compile_options(cudasim PRIVATE -ftls-model=initial-exec)
# Its threads never end, so it must outlive dlclose.
target_link_options(cudasim PRIVATE LINKER:-z,nodelete LINKER:--as-needed
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libcuda.map)
target_link_libraries(cudasim PRIVATE m Threads::Threads)
set_target_properties(cudasim PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LINKER_LANGUAGE C
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libcuda.map)

function(cudasim_test name program)
  add_executable(${program} ${ARGN} fixture.c scenario.c)
  target_link_libraries(${program} PRIVATE ${name} cudasim PkgConfig::CMOCKA)
  # This kind of path comes before LD_LIBRARY_PATH, which may lead to a real driver.
  target_link_options(${program} PRIVATE LINKER:--disable-new-dtags)
  add_test(NAME ${name} COMMAND ${program})
  # ThreadSanitizer would wait a second at the end of each child that has stream threads.
  set_tests_properties(${name} PROPERTIES TIMEOUT 600
                       ENVIRONMENT "TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0")
endfunction()

cudasim_test(cudasim test_violations test_violations.c test_behaviour.c)

if(NOT NCCL_INCLUDE_DIR)
  gradbus_skipped_test(ncclsim "the simulated NCCL needs nccl.h")
  return()
endif()

add_library(ncclsim SHARED nccl/agreement.c nccl/arithmetic.c nccl/clique.c nccl/communication.c
            nccl/communicator.c nccl/entry.c nccl/group.c nccl/life_cycle.c nccl/operation.c
            nccl/routes.c)
target_include_directories(ncclsim SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
# The driver's threads run its code, so it too must outlive dlclose.
target_link_options(ncclsim PRIVATE LINKER:-z,nodelete
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/nccl/libnccl.map)
target_link_libraries(ncclsim PRIVATE cudasim)
set_target_properties(ncclsim PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/nccl/libnccl.map)

cudasim_test(ncclsim test_nccl_violations nccl/test_violations.c nccl/test_behaviour.c
             nccl/fixture.c)
target_link_libraries(test_nccl_violations PRIVATE reference)
