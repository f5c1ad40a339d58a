gradbus_part(collective backoff.c call_sites.c cut.c deadlock.c direct.c eager.c match.c operation.c
             placement.c plan.c route.c shape.c staging.c stall.c tasks.c terms.c)
target_link_libraries(collective PUBLIC kernels shm)
