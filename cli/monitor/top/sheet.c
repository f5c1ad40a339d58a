#include "cli/monitor/top/sheet.h"

#include <langinfo.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct sheet sheet_new(int width) {
    return (struct sheet){MIN(MAX(width, 1), MOST_COLUMNS),
                          strcmp(nl_langinfo(CODESET), "UTF-8") == 0};
}

void sheet_free(struct sheet *sheet) {
    free(sheet->lines);
}

void sheet_start_line(struct sheet *sheet) {
    if (sheet->count == sheet->capacity) {
        sheet->capacity = 2 * sheet->capacity + 32;
        sheet->lines = reallocarray(sheet->lines, (size_t)sheet->capacity, sizeof *sheet->lines);
    }
    if (!sheet->lines)
        abort();
    sheet->lines[sheet->count++] = (struct line){0};
}

static struct line *last_line(const struct sheet *sheet) {
    return &sheet->lines[sheet->count - 1];
}

/* Combining marks are left out, since terminals do not agree on where the cursor is after them. */
static bool put(struct sheet *sheet, enum style style, wchar_t character) {
    struct line *line = last_line(sheet);
    character = wcwidth(character) < 0 ? L'?' : character;
    if (line->columns + wcwidth(character) > sheet->width)
        return false;
    if (wcwidth(character)) {
        line->columns += wcwidth(character);
        line->styles[line->length] = (uint8_t)style;
        line->text[line->length++] = character;
    }
    return true;
}

/* Returns how many bytes it has added. */
static size_t append(struct sheet *sheet, enum style style, const char *text, size_t bytes) {
    size_t done = 0;
    while (done < bytes) {
        wchar_t character = L'?';
        size_t length = sheet->is_unicode || text[done] > 0
                            ? mbrtowc(&character, text + done, bytes - done, &(mbstate_t){0})
                            : 1;
        if (!put(sheet, style, character))
            break;
        done += length && length <= bytes - done ? length : 1;
    }
    return done;
}

void sheet_print(struct sheet *sheet, enum style style, const char *format, ...) {
    char text[4 * MOST_COLUMNS + 1];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    append(sheet, style, text, strlen(text));
}

void sheet_fit(struct sheet *sheet, enum style style, int column) {
    struct line *line = last_line(sheet);
    if (line->columns > column) {
        while (line->length && line->columns >= column) {
            line->columns -= wcwidth(line->text[--line->length]);
            line->text[line->length] = L'\0';
        }
        put(sheet, line->styles[line->length], sheet->is_unicode ? L'\u2026' : L'~');
    }
    while (line->columns < column && put(sheet, style, L' ')) {
    }
}

void sheet_wrap(struct sheet *sheet, enum style style, const char *indent, const char *text) {
    for (size_t added = 1; *text && added;) {
        sheet_start_line(sheet);
        sheet_print(sheet, STYLE_FAINT, "%s", indent);
        const struct line start = *last_line(sheet);
        added = append(sheet, style, text, strlen(text));
        const char *space = text[added] ? memrchr(text, ' ', added + 1) : NULL;
        if (space && space > text) {
            *last_line(sheet) = start;
            added = append(sheet, style, text, (size_t)(space - text)) + 1;
        }
        text += added;
    }
}
