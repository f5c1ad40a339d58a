/* Lines of styled text that never exceed a width, for a terminal or a pipe. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <wchar.h>

#include "base/macros.h"

enum style {
    STYLE_PLAIN,
    STYLE_STRONG,
    STYLE_FAINT,
    STYLE_HEADING,
    STYLE_GOOD,
    STYLE_WARNING,
    STYLE_BAD,
    STYLE_TREND,
    STYLE_COUNT
};

enum { MOST_COLUMNS = 240 };

struct line {
    int length, columns;
    wchar_t text[MOST_COLUMNS + 1];
    uint8_t styles[MOST_COLUMNS];
};

struct sheet {
    int width;
    bool is_unicode;
    int fixed_count; /* the first lines, which do not scroll */
    struct line *lines;
    int count, capacity;
};

/* It follows the locale. */
struct sheet sheet_new(int width);
void sheet_free(struct sheet *sheet);

/* Starts a line. The calls below add to the last one, and cut off what does not fit. */
void sheet_start_line(struct sheet *sheet);
void sheet_print(struct sheet *sheet, enum style style, const char *format, ...) PRINTF_LIKE(3, 4);
/* Pads the line to that column, or shortens it and marks the cut. */
void sheet_fit(struct sheet *sheet, enum style style, int column);
/* On new lines, broken between words. */
void sheet_wrap(struct sheet *sheet, enum style style, const char *indent, const char *text);

static inline const char *sheet_choose(const struct sheet *sheet, const char *unicode,
                                       const char *ascii) {
    return sheet->is_unicode ? unicode : ascii;
}
