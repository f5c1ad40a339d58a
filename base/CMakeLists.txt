gradbus_part(base debug_lines.c error.c libraries.c log.c parse.c process.c range_map.c rank_set.c
             resources.c stamp_map.c symbols.c text.c thread.c)
target_link_libraries(base PUBLIC Threads::Threads)
if(GRADBUS_HAS_CUDA)
  target_sources(base PRIVATE driver.c nccl_library.c rebind.c)
endif()
