# The worker is gradbusd, executed again.
gradbus_part(gpu_worker report.c)
target_link_libraries(gpu_worker PUBLIC collective)
if(NOT GRADBUS_HAS_CUDA)
  target_sources(gpu_worker PRIVATE off.c)
  return()
endif()

target_sources(gpu_worker PRIVATE chunk.c device.c host_relay.c internode_channel.c memory.c rounds.c turns.c
               weighted_sums.c worker.c worker_channel.c)
target_link_libraries(gpu_worker PUBLIC cuda_kernels)
if(NCCL_INCLUDE_DIR)
  target_sources(gpu_worker PRIVATE launcher.c nccl_communicators.c)
  target_include_directories(gpu_worker SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
else()
  target_sources(gpu_worker PRIVATE nccl_communicators_off.c)
endif()
