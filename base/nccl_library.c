#include "base/nccl_library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/rebind.h"

#define NAME "libnccl.so.2"
#define IN_PACKAGES "nvidia/nccl/lib/" NAME
#define FLAGS (RTLD_NOW | RTLD_LOCAL)

/* Each step does nothing once an earlier one has found a library, or one that does not load. */
struct search {
    void *handle;
    int status;
};

static bool is_over(const struct search *search) {
    return search->handle || search->status < 0;
}

static void take_unless_shim(struct search *search, void *handle) {
    if (handle && dlsym(handle, "gradbus_connect"))
        dlclose(handle);
    else
        search->handle = handle;
}

/* The loader compares a path with no SONAME, so this gets past a shim that is loaded. */
static void try_file(struct search *search, const char *path) {
    if (is_over(search) || access(path, F_OK) < 0)
        return;
    void *handle = dlopen(path, FLAGS);
    if (!handle)
        search->status = ERROR(GRADBUS_EUNSUPPORTED, "there is no NCCL that loads: %s", dlerror());
    take_unless_shim(search, handle);
}

static void try_under(struct search *search, const char *folder, size_t length, const char *below) {
    char path[PATH_MAX];
    if (is_over(search) || !length ||
        snprintf(path, sizeof path, "%.*s/%s", (int)length, folder, below) >= (int)sizeof path)
        return;
    if (!strchr(below, '*')) {
        try_file(search, path);
        return;
    }
    glob_t found = {0};
    if (glob(path, 0, NULL, &found) == 0)
        for (size_t index = 0; index < found.gl_pathc; index++)
            try_file(search, found.gl_pathv[index]);
    globfree(&found);
}

static void try_variable(struct search *search, const char *variable, const char *below) {
    for (const char *folder = secure_getenv(variable); folder && *folder;
         folder += *folder == ':') {
        size_t length = strcspn(folder, ":");
        try_under(search, folder, length, below);
        folder += length;
    }
}

/* Only notes the path, since the loader's lock is held. */
static int note_packages(struct dl_phdr_info *object, UNUSED size_t size, void *path) {
    const char *end = strstr(object->dlpi_name, "-packages/");
    return end &&
           snprintf(path, PATH_MAX, "%.*s-packages/" IN_PACKAGES, (int)(end - object->dlpi_name),
                    object->dlpi_name) < PATH_MAX &&
           access(path, F_OK) == 0;
}

static void try_pip(struct search *search) {
    char path[PATH_MAX];
    if (dl_iterate_phdr(note_packages, path))
        try_file(search, path);
    /* The wheel's programs are in gradbus/bin. */
    if (realpath("/proc/self/exe", path))
        try_under(search, path, (size_t)(strrchr(path, '/') - path), "../../" IN_PACKAGES);
    try_variable(search, "PYTHONPATH", IN_PACKAGES);
    try_variable(search, "PATH", "../lib/python3*/*-packages/" IN_PACKAGES);
}

/* While the shim answers to NCCL's name, the loader does not look in its cache. Every format of
 * that file holds the paths as C strings. */
static void try_loader_cache(struct search *search) {
    FILE *cache = fopen("/etc/ld.so.cache", "re");
    if (!cache)
        return;
    char *text = NULL;
    size_t capacity = 0;
    while (!is_over(search) && getdelim(&text, &capacity, '\0', cache) > 0)
        if (*text == '/' && strcmp(strrchr(text, '/') + 1, NAME) == 0)
            try_file(search, text);
    free(text);
    fclose(cache);
}

static int find(void **handle) {
    struct search search = {0};
    take_unless_shim(&search, dlopen(NAME, FLAGS | RTLD_NOLOAD));
    try_variable(&search, "LD_LIBRARY_PATH", NAME);
    try_pip(&search);
    if (!is_over(&search))
        take_unless_shim(&search, dlopen(NAME, FLAGS));
    if (!is_over(&search))
        try_loader_cache(&search);
    *handle = search.handle;
    return is_over(&search) ? search.status
                            : ERROR(GRADBUS_EUNSUPPORTED,
                                    "there is no NCCL: no " NAME ", other than gradbus's shim, is "
                                    "on LD_LIBRARY_PATH, in pip's packages or in the system");
}

int nccl_library_require(const struct nccl_library *nccl, int least, const char *user) {
    int version = nccl->version;
    /* Up to 2.8, the major number counted thousands. */
    int major = version < 10000 ? 1000 : 10000;
    if (version >= least)
        return 0;
    return ERROR(GRADBUS_EUNSUPPORTED, "NCCL is too old: %s is %d.%d.%d, and %s needs %d.%d",
                 nccl->path, version / major, version % major / 100, version % 100, user,
                 least / 10000, least / 100 % 100);
}

int nccl_library_open(struct nccl_library *nccl) {
    void *handle;
    int status = find(&handle);
    if (status < 0)
        return status;
    struct link_map *object;
    if (dlinfo(handle, RTLD_DI_LINKMAP, &object) < 0)
        return ERROR(GRADBUS_ESYSTEM, "cannot inspect NCCL: %s", dlerror());
    int (*get_version)(int *) = (__typeof__(get_version))dlsym(handle, "ncclGetVersion");
    int version = 0;
    if (!get_version || get_version(&version) != 0)
        return ERROR(GRADBUS_EUNSUPPORTED, "%s does not give an NCCL version", object->l_name);
    *nccl = (struct nccl_library){handle, object->l_name, version};
    status = nccl_library_require(nccl, LEAST_NCCL_VERSION, "gradbus");
    if (status < 0)
        return status;
    /* NCCL calls some of its own public functions, such as ncclCommGetAsyncError, and the loader
     * gives those calls to a preloaded shim. */
    return rebind_to_itself(object, "nccl");
}
