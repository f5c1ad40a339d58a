gradbus_part(proto cluster_request.c endpoint.c launch.c socket.c wire.c)
target_compile_definitions(proto PRIVATE GRADBUS_BIN_FROM_LIB="${GRADBUS_BIN_FROM_LIB}")
target_link_libraries(proto PUBLIC base)

# Which job a process belongs to, and which daemon serves it. The library, the command, the NCCL
# shim and the Python package must all come to the same answer.
gradbus_part(services lookup/coordinator.c lookup/greeting.c lookup/identity.c
             lookup/installation.c lookup/service.c)
target_link_libraries(services PUBLIC proto)
