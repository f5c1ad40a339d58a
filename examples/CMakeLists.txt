set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(allreduce allreduce.c)
target_link_libraries(allreduce PRIVATE gradbus::gradbus)
