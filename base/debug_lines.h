/* Looks an address up in a DWARF line table, of version 2 to 5. Any contents are safe. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct section {
    const uint8_t *at, *end;
};

struct debug_sections {
    struct section lines, line_strings, strings; /* .debug_line, .debug_line_str, .debug_str */
};

/* NULL unless a whole string starts at that offset. */
const char *section_string(struct section section, uint64_t offset);

/* The file's name points into the sections. */
bool debug_lines_find(const struct debug_sections *sections, uint64_t address, const char **file,
                      uint64_t *line);
