set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# The product's warnings are GCC's to give.
foreach(part base kernels proto shm collective cluster_basics rounds daemon)
  target_compile_options(${part} PRIVATE -w -fsanitize-coverage=inline-8bit-counters,pc-table
                         "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/redirects.h")
endforeach()

# These read shared memory, and memory.c hears of each of their loads.
set(loads -fsanitize-coverage=trace-loads)
target_compile_options(collective PRIVATE ${loads})
target_compile_options(shm PRIVATE ${loads})
foreach(name bootstrap/pair bootstrap/shrink bootstrap/split core/channel core/group core/pairs
        gpu/attachment internode/group_proxy internode/pipeline
        internode/proxy_channel monitor/record monitor/recorder monitor/stall_report
        core/inquiry core/whereabouts reduce/engine reduce/engine_channel)
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/daemon/${name}.c TARGET_DIRECTORY daemon
               APPEND PROPERTY COMPILE_OPTIONS ${loads})
endforeach()

# The reducers would take most of the build's time. One stands for all, and memory.c checks what it
# is given.
set_property(TARGET reducers PROPERTY SOURCES ${PROJECT_SOURCE_DIR}/kernels/cpu/scalar.c)
target_compile_options(reducers PRIVATE -w -fno-sanitize=all -O0 -g0)
foreach(name avx2 avx512 neon portable)
  target_compile_definitions(kernels PRIVATE reducers_${name}=reducers_scalar)
endforeach()
set_property(TARGET transport PROPERTY SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/transport.c)

set(sources clients.c corruption.c fibers.c links.c machine.c memory.c network.c nodes.c ranks.c
    script.c workers.c)
add_library(fakes OBJECT ${sources})
target_link_libraries(fakes PUBLIC daemon)
target_link_options(fakes PUBLIC -fsanitize=fuzzer)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(STRINGS ${source} wraps REGEX "^WRAP")
  list(TRANSFORM wraps REPLACE "^WRAP[^,]*, ([a-z_]+).*" "LINKER:--wrap=\\1")
  target_link_options(fakes PUBLIC ${wraps})
endforeach()

add_library(scripts STATIC target.c)
foreach(name config frames requests rings)
  add_executable(fuzz_${name} fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE fakes scripts)
endforeach()
