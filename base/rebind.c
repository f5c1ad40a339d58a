#include "base/rebind.h"

#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

static uintptr_t value_of(const struct link_map *library, Elf64_Sxword tag) {
    for (const Elf64_Dyn *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

static void *at_offset(const struct link_map *library, uintptr_t offset) {
    return (void *)(library->l_addr + offset); // NOLINT(performance-no-int-to-ptr)
}

/* The loader has turned these offsets into addresses, unless the dynamic section is read-only. */
static const void *table_of(const struct link_map *library, Elf64_Sxword tag) {
    uintptr_t value = value_of(library, tag);
    return at_offset(library, value < library->l_addr ? value : value - library->l_addr);
}

static int rebind_table(const struct link_map *library, const char *prefix, Elf64_Sxword table,
                        Elf64_Sxword size) {
    const Elf64_Sym *symbols = table_of(library, DT_SYMTAB);
    const char *names = table_of(library, DT_STRTAB);
    const Elf64_Rela *uses = table_of(library, table);
    size_t count = value_of(library, size) / sizeof *uses;
    for (const Elf64_Rela *use = uses; use < uses + count; use++) {
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(use->r_info)];
        if (symbol->st_shndx == SHN_UNDEF || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC ||
            strncmp(names + symbol->st_name, prefix, strlen(prefix)) != 0)
            continue;
        void **slot = at_offset(library, use->r_offset);
        void *own = at_offset(library, symbol->st_value + (uintptr_t)use->r_addend);
        if (*slot == own)
            continue;
        /* The page stays writable, since it may hold variables too. */
        size_t into_page = (uintptr_t)slot % (size_t)getpagesize();
        if (mprotect((char *)slot - into_page, into_page + sizeof own, PROT_READ | PROT_WRITE) < 0)
            return ERROR_SYSTEM(errno, "cannot bind %s in %s", names + symbol->st_name,
                                library->l_name);
        *slot = own;
    }
    return 0;
}

int rebind_to_itself(const struct link_map *library, const char *prefix) {
    int status = rebind_table(library, prefix, DT_JMPREL, DT_PLTRELSZ);
    return status < 0 ? status : rebind_table(library, prefix, DT_RELA, DT_RELASZ);
}
