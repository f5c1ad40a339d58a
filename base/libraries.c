#include "base/libraries.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>

#include "base/error.h"

#define FLAGS (RTLD_NOW | RTLD_LOCAL)
#define CARRIED(name) "$ORIGIN/../lib/libgradbus-" name ".so"

static void *open_system(const char *name) {
    void *library = dlopen(name, FLAGS);
    if (!library)
        error_format("%s", dlerror());
    return library;
}

static bool is_too_old(void *ucx) {
    void (*get_version)(unsigned *, unsigned *, unsigned *) =
        (__typeof__(get_version))dlsym(ucx, "ucp_get_version");
    unsigned major = 0, minor = 0, release = 0;
    if (get_version)
        get_version(&major, &minor, &release);
    return major <= 1 && minor < LEAST_UCX_MINOR;
}

void *library_open_ucx(void) {
    void *system = open_system("libucp.so.0");
    if (system && !is_too_old(system))
        return system;
    /* The wheel's UCX would find the other one's modules. */
    if (system)
        setenv("UCX_MODULES", "none", true);
    void *carried = dlopen(CARRIED("ucx"), FLAGS);
    return carried ? carried : system;
}

void *library_open_microhttpd(void) {
    void *system = open_system("libmicrohttpd.so.12");
    return system ? system : dlopen(CARRIED("microhttpd"), FLAGS);
}

void *library_open_curl(void) {
    void *library = open_system("libcurl.so.4");
    if (!library && !(library = dlopen("libcurl-gnutls.so.4", FLAGS)))
        error_format("etcd needs libcurl (Debian's libcurl4): %s", error_text());
    return library;
}
