/* A failing function returns a negative gradbus_status and leaves its message with the thread. */
#pragma once

#include <errno.h>
#include <gradbus.h>

#include "base/macros.h"

enum { ERROR_TEXT_BYTES = 512 };

/* The arguments may include error_text() itself, to put context in front of it. */
COLD void error_format(const char *format, ...) PRINTF_LIKE(1, 2);
/* Appends strerror(number). */
COLD void error_format_system(int number, const char *format, ...) PRINTF_LIKE(2, 3);
const char *error_text(void);
const char *error_status_name(int status);

static inline int error_status_of(int number) {
    switch (number) {
    case ENOMEM:
    case ENOSPC:
    case ENOBUFS:
        return GRADBUS_ENOMEM;
    case EMFILE:
    case ENFILE:
    case EAGAIN:
    case EFBIG:
    case ETOOMANYREFS:
        return GRADBUS_ELIMIT;
    case EACCES:
    case EPERM:
        return GRADBUS_EDENIED;
    default:
        return GRADBUS_ESYSTEM;
    }
}

/* Macros, so that the compiler and the analyser see that the value is a failure. */
#define ERROR(status, ...) (error_format(__VA_ARGS__), (status))
#define ERROR_NO_MEMORY() ERROR(GRADBUS_ENOMEM, "out of memory")
#define ERROR_SYSTEM(number, ...)                        \
    __extension__({                                      \
        int error_number_ = (number);                    \
        error_format_system(error_number_, __VA_ARGS__); \
        error_status_of(error_number_);                  \
    })

/* For clean-up code: at the end of the scope, the thread's message is again what it was here. */
#define ERROR_KEEP() \
    __attribute__((cleanup(error_restore))) struct error_copy error_kept_ = error_save()

struct error_copy {
    char text[ERROR_TEXT_BYTES];
};
struct error_copy error_save(void);
void error_restore(const struct error_copy *copy);
