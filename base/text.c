#include "base/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void text_append(struct text *text, const char *format, ...) {
    size_t room = sizeof text->chars - text->length;
    va_list arguments;
    va_start(arguments, format);
    int wanted = vsnprintf(text->chars + text->length, room, format, arguments);
    va_end(arguments);
    if (wanted > 0)
        text->length += MIN((size_t)wanted, room - 1);
}

void text_copy(char *to, const char *from, size_t capacity) {
    size_t length = strnlen(from, capacity - 1);
    memcpy(to, from, length);
    to[length] = '\0';
}

struct size_text text_of_size(uint64_t bytes) {
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    struct size_text text;
    if (bytes < 10 * KIB) {
        snprintf(text.chars, sizeof text.chars, "%" PRIu64 " bytes", bytes);
        return text;
    }
    double value = (double)bytes / 1024;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    snprintf(text.chars, sizeof text.chars, "%.4g %s", value, units[unit]);
    return text;
}
