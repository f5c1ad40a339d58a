gradbus_part(shm bell.c endpoint.c launch.c roster.c segment.c wire.c)
target_compile_definitions(shm PRIVATE GRADBUS_BIN_FROM_LIB="${GRADBUS_BIN_FROM_LIB}")
target_link_libraries(shm PUBLIC base)
