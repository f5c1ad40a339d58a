add_executable(gradbus_cli flags.c keygen.c main.c mps.c output_queue.c preload.c relay.c
               rendezvous.c run.c supervisor.c watchdog.c bench/command.c bench/comparison.c
               bench/measure.c bench/pattern.c bench/report.c bench/trial.c)
target_sources(gradbus_cli PRIVATE doctor/command.c doctor/host.c doctor/network.c)
foreach(name fields format merged_report py_spy query stacks status trace top/banner top/canvas
             top/command top/screen top/table top/trends)
  target_sources(gradbus_cli PRIVATE monitor/${name}.c)
endforeach()
target_link_libraries(gradbus_cli PRIVATE gradbus cluster_basics collective services
                      PkgConfig::JANSSON PkgConfig::NCURSES)
if(GRADBUS_HAS_CUDA)
  target_sources(gradbus_cli PRIVATE bench/gpu/engine.c bench/gpu/load.c bench/gpu/measure.c
                 doctor/gpu.c doctor/gpu_engine.c)
  target_link_libraries(gradbus_cli PRIVATE cuda_kernels)
  if(NCCL_INCLUDE_DIR)
    target_sources(gradbus_cli PRIVATE bench/gpu/plain_nccl.c)
    target_include_directories(gradbus_cli SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  else()
    target_sources(gradbus_cli PRIVATE bench/gpu/plain_nccl_off.c)
  endif()
else()
  target_sources(gradbus_cli PRIVATE bench/gpu/off.c doctor/gpu_off.c)
endif()
set_target_properties(gradbus_cli PROPERTIES OUTPUT_NAME gradbus
                      INSTALL_RPATH "$ORIGIN/${GRADBUS_LIB_FROM_BIN}")
gradbus_optimise_across_files(gradbus_cli)
