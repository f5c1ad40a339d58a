/* Variables that release their resource when they go out of scope. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static inline void fd_close(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

/* Hands a descriptor on, so that its old variable no longer closes it. */
static inline int fd_take(int *fd) {
    int taken = *fd;
    *fd = -1;
    return taken;
}

static inline void file_close(FILE **file) {
    if (*file)
        fclose(*file);
}

#define CLEANUP_CLOSE __attribute__((cleanup(fd_close)))
#define CLEANUP_FCLOSE __attribute__((cleanup(file_close)))
