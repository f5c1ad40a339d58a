#include "base/debug_lines.h"

#include <string.h>

#include "base/macros.h"

enum {
    OP_EXTENDED,
    OP_COPY,
    OP_ADVANCE_PC,
    OP_ADVANCE_LINE,
    OP_SET_FILE,
    OP_CONST_ADD_PC = 8,
    OP_FIXED_ADVANCE_PC
};
enum { EXTENDED_END_SEQUENCE = 1, EXTENDED_SET_ADDRESS };
enum { CONTENT_PATH = 1 };
enum {
    FORM_STRING = 0x08,
    FORM_STRP = 0x0e,
    FORM_UDATA = 0x0f,
    FORM_DATA16 = 0x1e,
    FORM_LINE_STRP = 0x1f
};

struct unit {
    uint64_t version, offset_bytes, step, line_range, first_special;
    int64_t line_base;
    struct section operand_counts, tables, program;
};

struct row {
    uint64_t address, file, line;
};

const char *section_string(struct section section, uint64_t offset) {
    size_t bytes = (size_t)(section.end - section.at);
    return offset < bytes && memchr(section.at + offset, 0, bytes - offset)
               ? (const char *)section.at + offset
               : NULL;
}

/* These move the section's start on, and give zeros at its end. */

static struct section take(struct section *from, uint64_t bytes) {
    struct section part = {from->at, from->at + MIN(bytes, (uint64_t)(from->end - from->at))};
    from->at = part.end;
    return part;
}

static uint64_t take_fixed(struct section *from, uint64_t bytes) {
    uint64_t value = 0;
    for (uint64_t index = 0; index < MIN(bytes, sizeof value) && from->at < from->end; index++)
        value |= (uint64_t)*from->at++ << 8 * index;
    return value;
}

static uint64_t take_variable(struct section *from, bool is_signed) {
    uint64_t value = 0;
    uint64_t byte = 0x80;
    unsigned shift = 0;
    for (; (byte & 0x80) && shift < 64; shift += 7) {
        byte = take_fixed(from, 1);
        value |= (byte & 0x7f) << shift;
    }
    return is_signed && (byte & 0x40) && shift < 64 ? value | UINT64_MAX << shift : value;
}

static const char *take_string(struct section *from) {
    const char *string = section_string(*from, 0);
    take(from, string ? strlen(string) + 1 : UINT64_MAX);
    return string ? string : "";
}

static bool take_unit(struct section *lines, struct unit *unit) {
    uint64_t length = take_fixed(lines, 4);
    unit->offset_bytes = length == UINT32_MAX ? 8 : 4;
    unit->program = take(lines, length == UINT32_MAX ? take_fixed(lines, 8) : length);
    unit->version = take_fixed(&unit->program, 2);
    take(&unit->program, unit->version >= 5 ? 2 : 0);
    struct section header = take(&unit->program, take_fixed(&unit->program, unit->offset_bytes));
    unit->step = take_fixed(&header, 1);
    take(&header, unit->version >= 4 ? 2 : 1);
    uint64_t base = take_fixed(&header, 1);
    unit->line_base = (int64_t)base - (base & 0x80 ? 0x100 : 0);
    unit->line_range = take_fixed(&header, 1);
    unit->first_special = take_fixed(&header, 1);
    unit->operand_counts = take(&header, unit->first_special - 1);
    unit->tables = header;
    return unit->version >= 2 && unit->version <= 5 && unit->line_range && unit->first_special;
}

enum step { STEP_MOVED, STEP_GAVE_ROW, STEP_ENDED_SEQUENCE };

static enum step take_step(struct unit *unit, struct row *row) {
    struct section *program = &unit->program;
    uint64_t op = take_fixed(program, 1);
    if (op >= unit->first_special) {
        row->address += (op - unit->first_special) / unit->line_range * unit->step;
        row->line += (uint64_t)unit->line_base + (op - unit->first_special) % unit->line_range;
        return STEP_GAVE_ROW;
    }
    if (op == OP_EXTENDED) {
        struct section operands = take(program, take_variable(program, false));
        op = take_fixed(&operands, 1);
        if (op == EXTENDED_SET_ADDRESS)
            row->address = take_fixed(&operands, sizeof row->address);
        return op == EXTENDED_END_SEQUENCE ? STEP_ENDED_SEQUENCE : STEP_MOVED;
    }
    if (op == OP_ADVANCE_PC) {
        row->address += take_variable(program, false) * unit->step;
    } else if (op == OP_ADVANCE_LINE) {
        row->line += take_variable(program, true);
    } else if (op == OP_SET_FILE) {
        row->file = take_variable(program, false);
    } else if (op == OP_CONST_ADD_PC) {
        row->address += (UINT8_MAX - unit->first_special) / unit->line_range * unit->step;
    } else if (op == OP_FIXED_ADVANCE_PC) {
        row->address += take_fixed(program, 2);
    } else {
        struct section counts = unit->operand_counts;
        take(&counts, op - 1);
        for (uint64_t left = take_fixed(&counts, 1); left; left--)
            take_variable(program, false);
    }
    return op == OP_COPY ? STEP_GAVE_ROW : STEP_MOVED;
}

static bool find_row(struct unit *unit, uint64_t address, struct row *found) {
    const struct row first = {0, 1, 1};
    struct row row = first;
    bool has_row = false;
    /* The linker leaves the sequences of discarded code at address 0. */
    bool is_discarded = false;
    while (unit->program.at < unit->program.end) {
        enum step step = take_step(unit, &row);
        if (step == STEP_MOVED)
            continue;
        if (has_row && !is_discarded && found->address <= address && address < row.address)
            return true;
        is_discarded = has_row ? is_discarded : !row.address;
        has_row = step == STEP_GAVE_ROW;
        *found = row;
        row = has_row ? row : first;
    }
    return false;
}

/* Before version 5, files count from 1. */
static const char *find_old_file(struct section tables, uint64_t number) {
    while (*take_string(&tables)) {
    }
    for (const char *name; *(name = take_string(&tables));) {
        if (--number == 0)
            return name;
        for (int field = 0; field < 3; field++)
            take_variable(&tables, false);
    }
    return NULL;
}

/* Returns NULL if the field is no string. An unknown form ends the tables. */
static const char *take_field(const struct debug_sections *sections, struct unit *unit,
                              uint64_t form) {
    if (form == FORM_STRING)
        return take_string(&unit->tables);
    if (form == FORM_STRP || form == FORM_LINE_STRP)
        return section_string(form == FORM_STRP ? sections->strings : sections->line_strings,
                              take_fixed(&unit->tables, unit->offset_bytes));
    if (form == FORM_UDATA)
        take_variable(&unit->tables, false);
    else
        take(&unit->tables, form == FORM_DATA16 ? 16 : UINT64_MAX);
    return NULL;
}

/* Takes a table of directories or files, and returns the path of that entry. */
static const char *take_table(const struct debug_sections *sections, struct unit *unit,
                              uint64_t wanted) {
    uint64_t fields = take_fixed(&unit->tables, 1);
    const struct section first_format = unit->tables;
    for (uint64_t left = 2 * fields; left; left--)
        take_variable(&unit->tables, false);
    uint64_t count = take_variable(&unit->tables, false);
    const char *path = NULL;
    for (uint64_t entry = 0; fields && entry < count && unit->tables.at < unit->tables.end;
         entry++) {
        struct section format = first_format;
        for (uint64_t field = 0; field < fields; field++) {
            bool is_path = take_variable(&format, false) == CONTENT_PATH;
            const char *string = take_field(sections, unit, take_variable(&format, false));
            path = is_path && entry == wanted ? string : path;
        }
    }
    return path;
}

bool debug_lines_find(const struct debug_sections *sections, uint64_t address, const char **file,
                      uint64_t *line) {
    for (struct section lines = sections->lines; lines.at < lines.end;) {
        struct unit unit;
        struct row row = {0};
        if (!take_unit(&lines, &unit) || !find_row(&unit, address, &row))
            continue;
        if (unit.version >= 5)
            take_table(sections, &unit, 0);
        *file = unit.version >= 5 ? take_table(sections, &unit, row.file)
                                  : find_old_file(unit.tables, row.file);
        *line = row.line;
        return *file && *line;
    }
    return false;
}
