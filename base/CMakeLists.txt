gradbus_part(base error.c log.c parse.c range_map.c rank_set.c resources.c text.c thread.c)
target_link_libraries(base PUBLIC Threads::Threads)
