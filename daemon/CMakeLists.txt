pkg_check_modules(LIBURING REQUIRED IMPORTED_TARGET liburing>=2.2)
pkg_check_modules(NUMA REQUIRED IMPORTED_TARGET numa)

gradbus_part(daemon buffer.c channel.c client.c engine.c group.c heap.c job.c listener.c loop.c
             loop_epoll.c loop_uring.c muster.c options.c pager.c quota.c rendezvous.c requests.c
             server.c)
target_link_libraries(daemon PUBLIC collective PkgConfig::LIBURING PkgConfig::NUMA)

add_executable(gradbusd main.c)
target_link_libraries(gradbusd PRIVATE daemon)
gradbus_optimise_across_files(gradbusd)
