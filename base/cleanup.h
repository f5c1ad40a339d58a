/* Variables that release their resource when they go out of scope. */
#pragma once

#include <fcntl.h>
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

/* In a process with a standard stream closed, a descriptor in its place would get the prints. */
static inline int fd_avoid_streams(int fd) {
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    return moved;
}

static inline void file_close(FILE **file) {
    if (*file)
        fclose(*file);
}

static inline void memory_free(void *pointer) {
    free(*(void **)pointer);
}

#define CLEANUP_FREE __attribute__((cleanup(memory_free)))
#define CLEANUP_CLOSE __attribute__((cleanup(fd_close)))
#define CLEANUP_FCLOSE __attribute__((cleanup(file_close)))
