#include "base/symbols.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/cleanup.h"
#include "base/debug_lines.h"

/* The table is searched from its start, while the caller waits. */
#define MOST_LINE_BYTES (32 * MIB)

struct tables {
    struct debug_sections debug;
    struct section symbols, names;
};

static struct section part_of(struct section file, uint64_t offset, uint64_t bytes) {
    size_t size = (size_t)(file.end - file.at);
    return offset <= size && bytes <= size - offset
               ? (struct section){file.at + offset, file.at + offset + bytes}
               : (struct section){file.at, file.at};
}

/* Leaves zeros if the file has no such bytes. */
static void read_part(struct section file, uint64_t offset, void *to, size_t bytes) {
    struct section part = part_of(file, offset, bytes);
    memset(to, 0, bytes);
    memcpy(to, part.at, (size_t)(part.end - part.at));
}

static struct section read_section(struct section file, const Elf64_Ehdr *header, size_t index,
                                   Elf64_Shdr *entry) {
    read_part(file, header->e_shoff + index * sizeof *entry, entry, sizeof *entry);
    bool is_plain = entry->sh_type != SHT_NOBITS && !(entry->sh_flags & SHF_COMPRESSED);
    return part_of(file, entry->sh_offset, is_plain ? entry->sh_size : 0);
}

static struct tables find_tables(struct section file) {
    const struct section none = {file.at, file.at};
    struct tables tables = {{none, none, none}, none, none};
    Elf64_Ehdr header;
    Elf64_Shdr entry;
    read_part(file, 0, &header, sizeof header);
    struct section titles = read_section(file, &header, header.e_shstrndx, &entry);
    for (size_t index = 0; index < header.e_shnum; index++) {
        struct section section = read_section(file, &header, index, &entry);
        const char *title = section_string(titles, entry.sh_name);
        if (!title)
            continue;
        if (strcmp(title, ".debug_line") == 0 && entry.sh_size <= MOST_LINE_BYTES) {
            tables.debug.lines = section;
        } else if (strcmp(title, ".debug_line_str") == 0) {
            tables.debug.line_strings = section;
        } else if (strcmp(title, ".debug_str") == 0) {
            tables.debug.strings = section;
        } else if (entry.sh_type == SHT_SYMTAB) {
            tables.symbols = section;
            tables.names = read_section(file, &header, entry.sh_link, &entry);
        }
    }
    return tables;
}

/* C++ names are spelt out, without their parameters, if the program has the means. */
static void describe_symbol(const char *name, uint64_t offset, struct text *text) {
    char *(*demangle)(const char *, char *, size_t *, int *) =
        strncmp(name, "_Z", 2) == 0 ? dlsym(RTLD_DEFAULT, "__cxa_demangle") : NULL;
    CLEANUP_FREE char *plain = demangle ? demangle(name, NULL, NULL, NULL) : NULL;
    name = plain && *plain != '(' ? plain : name;
    text_append(text, "%.*s+0x%" PRIx64, (int)MIN(strcspn(name, "("), sizeof text->chars / 2), name,
                offset);
}

static bool describe_from(struct section file, uint64_t after_call, struct text *text) {
    const struct tables tables = find_tables(file);
    const char *name;
    uint64_t line;
    if (debug_lines_find(&tables.debug, after_call - 1, &name, &line)) {
        text_append(text, "%s:%" PRIu64, basename(name), line);
        return true;
    }
    Elf64_Sym symbol;
    for (size_t at = 0; at < (size_t)(tables.symbols.end - tables.symbols.at);
         at += sizeof symbol) {
        read_part(tables.symbols, at, &symbol, sizeof symbol);
        if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC &&
            after_call - 1 - symbol.st_value < symbol.st_size &&
            (name = section_string(tables.names, symbol.st_name))) {
            describe_symbol(name, after_call - symbol.st_value, text);
            return true;
        }
    }
    return false;
}

static bool describe_from_file(const char *path, uint64_t after_call, struct text *text) {
    CLEANUP_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat info;
    if (fd < 0 || fstat(fd, &info) < 0)
        return false;
    uint8_t *bytes = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (bytes == MAP_FAILED)
        return false;
    bool is_found = describe_from((struct section){bytes, bytes + info.st_size}, after_call, text);
    munmap(bytes, (size_t)info.st_size);
    return is_found;
}

void symbols_describe_call(const void *return_address, struct text *text) {
    Dl_info info;
    struct link_map *object;
    uintptr_t address = (uintptr_t)return_address;
    if (!dladdr1((const char *)return_address - 1, &info, (void **)&object, RTLD_DL_LINKMAP)) {
        text_append(text, "0x%" PRIxPTR, address);
        return;
    }
    if (describe_from_file(*object->l_name ? object->l_name : "/proc/self/exe",
                           address - object->l_addr, text))
        return;
    if (info.dli_sname)
        describe_symbol(info.dli_sname, address - (uintptr_t)info.dli_saddr, text);
    else
        text_append(text, "%s+0x%" PRIxPTR, basename(info.dli_fname), address - object->l_addr);
}
