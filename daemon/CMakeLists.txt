# UCX is opened at run time, so only its headers are needed here.
gradbus_part(transport transport/cipher.c transport/connector.c transport/devices.c
             transport/sockets.c transport/stream.c transport/stripe.c transport/transport.c
             transport/ucx.c transport/ucx_worker.c)
target_include_directories(transport SYSTEM PRIVATE ${UCX_INCLUDE_DIRS})
target_link_libraries(transport PUBLIC cluster_basics ${CMAKE_DL_LIBS})

# Apart from the daemon, since the command makes keys and checks addresses too.
gradbus_part(cluster_basics net/address.c config/cluster_key.c config/etcd_urls.c)
target_link_libraries(cluster_basics PUBLIC base PkgConfig::SODIUM)

# The state machines of accumulators and of an elected coordinator, which the simulator drives too.
gradbus_part(rounds cluster/mandate.c elastic/receipt.c)
foreach(name ancestry contributor handover node_status participant reserve results round_buffer
        slots summing view)
  target_sources(rounds PRIVATE elastic/participant/${name}.c)
endforeach()
foreach(name attempt closing model_history round_coordinator topology)
  target_sources(rounds PRIVATE elastic/round_coordinator/${name}.c)
endforeach()
target_link_libraries(rounds PUBLIC collective)

gradbus_part(daemon event/loop.c event/loop_epoll.c event/loop_uring.c)
target_sources(daemon PRIVATE config/file.c config/ini.c config/keys.c config/options.c
               config/quotas.c config/spelling.c)
target_sources(daemon PRIVATE memory/headroom.c memory/heap.c memory/pager.c memory/user.c)
target_sources(daemon PRIVATE cluster/acceptor.c cluster/byte_queue.c cluster/cluster.c
               cluster/coordinator.c cluster/deaths.c cluster/link.c cluster/log_limiter.c
               cluster/membership.c cluster/peers.c cluster/resolver.c cluster/seal.c)
target_sources(daemon PRIVATE cluster/candidacy.c cluster/election.c cluster/etcd.c)
target_sources(daemon PRIVATE core/buffer.c core/channel.c core/client.c core/core.c
               core/death.c core/group.c core/inquiry.c core/job.c core/owned_memory.c
               core/pairs.c core/stack_query.c core/wait_reports.c core/whereabouts.c)
target_sources(daemon PRIVATE reduce/engine.c reduce/engine_channel.c reduce/engine_waits.c)
target_sources(daemon PRIVATE gpu/attachment.c gpu/job_gpu.c gpu/pool.c
               gpu/worker_supervisor.c)
target_sources(daemon PRIVATE internode/envelopes.c internode/group_proxy.c internode/internode.c
               internode/lease.c internode/pipeline.c internode/proxy_channel.c
               internode/remote_whereabouts.c internode/stall_query.c)
target_sources(daemon PRIVATE bootstrap/join.c bootstrap/join_registry.c
               bootstrap/pair.c bootstrap/quorum.c bootstrap/rendezvous.c bootstrap/shrink.c
               bootstrap/split.c bootstrap/successor.c)
target_sources(daemon PRIVATE elastic/backing.c elastic/executor.c elastic/instance.c
               elastic/member_requests.c elastic/proxy_transfer.c elastic/registry.c
               elastic/round_events.c elastic/round_proxy.c)
foreach(name archive diagnosis exporter group_json job_history metrics monitor_connection
        operation_times postmortem record recorder round_log stall stall_report status_report
        straggler timebase)
  target_sources(daemon PRIVATE monitor/${name}.c)
endforeach()
target_sources(daemon PRIVATE server/cluster_dispatch.c server/connection.c server/listener.c
               server/reload.c server/requests.c server/server.c server/systemd.c)
target_include_directories(daemon SYSTEM PRIVATE ${MICROHTTPD_INCLUDE_DIRS} ${CURL_INCLUDE_DIRS})
target_link_libraries(daemon PUBLIC cluster_basics collective rounds transport PkgConfig::INIH
                      PkgConfig::JANSSON PkgConfig::LIBURING PkgConfig::NUMA PkgConfig::SYSTEMD)

add_executable(gradbusd main.c)
target_link_libraries(gradbusd PRIVATE daemon gpu_worker)
gradbus_optimise_across_files(gradbusd)
