add_library(gradbus SHARED conn/connection.c conn/discovery.c memory/buffers.c)
target_sources(gradbus PRIVATE core/channel.c core/channel_failure.c core/client.c
               core/completions.c core/footprints.c core/gpu_steps.c core/group.c core/hazards.c
               core/hold.c core/internode.c core/interruption.c core/progress.c core/publishing.c
               core/replays.c core/responder.c core/sites.c core/sleep.c core/streams.c
               core/watchdog.c)
target_sources(gradbus PRIVATE api/about.c api/allocation.c api/batch.c api/client.c
               api/collectives.c api/gpu_engine.c api/gpu_set_up.c api/group.c api/new_group.c
               api/options.c api/request.c api/sync.c api/transfer.c)
target_sources(gradbus PRIVATE set/broadcast.c set/catalogue.c set/commit.c set/fetch.c set/launch.c
               set/layout.c set/poll.c set/set.c set/shaped.c set/step.c)
target_sources(gradbus PRIVATE elastic/accumulator.c elastic/events.c elastic/membership.c
               elastic/rounds.c elastic/session.c elastic/standing.c elastic/state.c)
if(GRADBUS_HAS_CUDA)
  target_sources(gradbus PRIVATE gpu/accumulator.c gpu/capture.c gpu/enqueue.c gpu/gate.c
                 gpu/memory.c gpu/nccl_engine.c gpu/ordering.c gpu/peer_blocks.c gpu/port.c
                 gpu/ranks_engine.c gpu/stream_marker.c)
  target_link_libraries(gradbus PRIVATE gate_fatbin)
  if(NCCL_INCLUDE_DIR)
    target_sources(gradbus PRIVATE gpu/nccl_communicator.c gpu/nccl_lease.c)
    target_include_directories(gradbus SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  else()
    target_sources(gradbus PRIVATE gpu/nccl_communicator_off.c)
  endif()
else()
  target_sources(gradbus PRIVATE gpu/off.c)
endif()
add_library(gradbus::gradbus ALIAS gradbus)
target_link_libraries(gradbus PRIVATE collective services)
target_include_directories(gradbus INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# nodelete: its threads and fork handlers must outlive a dlclose.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/libgradbus.map)
target_link_options(gradbus PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(gradbus PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                      LINK_DEPENDS ${exports})
gradbus_optimise_across_files(gradbus)
