#include "libclient/core/sites.h"

#include <pthread.h>

#include "base/site_cache.h"
#include "base/symbols.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char texts[SITE_TABLE_BYTES];
static uint32_t used_bytes = SITE_UNKNOWN + 1;
static struct site_cache by_address;

static _Atomic gradbus_site_finder site_finder;
static _Atomic gradbus_stack_reader stack_reader;
/* Until then, a call need not look at the thread's own variable. */
static _Atomic bool has_wrapper;
static _Thread_local const void *caller;

static void lock_table(void) {
    pthread_mutex_lock(&lock);
}

static void unlock_table(void) {
    pthread_mutex_unlock(&lock);
}

static void watch_forks(void) {
    pthread_atfork(lock_table, unlock_table, unlock_table);
}

/* Of a long one the end is kept, which has the line. */
static void shorten(const char *text, char site[static SITE_BYTES]) {
    size_t length = strlen(text);
    char inert[4 * SITE_BYTES + 1];
    text_defuse(inert, text + length - MIN(length, SITE_BYTES), sizeof inert);
    length = strlen(inert);
    if (length < SITE_BYTES) {
        memcpy(site, inert, length + 1);
        return;
    }
    const char *rest = inert + length - (SITE_BYTES - sizeof "...");
    while ((*rest & 0xc0) == 0x80)
        rest++;
    text_copy(stpcpy(site, "..."), rest, SITE_BYTES - strlen("..."));
}

uint32_t gradbus_site(const char *text) {
    if (!text || !*text)
        return SITE_UNKNOWN;
    char site[SITE_BYTES];
    shorten(text, site);
    uint32_t bytes = (uint32_t)strlen(site) + 1;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    lock_table();
    uint32_t number = SITE_UNKNOWN + 1;
    while (number < used_bytes && strcmp(texts + number, site) != 0)
        number += (uint32_t)strlen(texts + number) + 1;
    if (number == used_bytes && number + bytes <= sizeof texts) {
        memcpy(texts + number, site, bytes);
        used_bytes += bytes;
    }
    number = number < used_bytes ? number : SITE_UNKNOWN;
    unlock_table();
    return number;
}

void gradbus_locate_with(gradbus_site_finder find_site, gradbus_stack_reader read_stack) {
    site_finder = find_site;
    stack_reader = read_stack;
    has_wrapper = true;
}

void gradbus_call_from(const void *return_address) {
    if (!atomic_load_explicit(&has_wrapper, memory_order_relaxed))
        has_wrapper = true;
    caller = return_address;
}

gradbus_stack_reader sites_stack_reader(void) {
    return stack_reader;
}

COLD static uint32_t add_address(const void *return_address) {
    struct text text = {0};
    symbols_describe_call(return_address, &text);
    uint32_t site = gradbus_site(text.chars);
    site_cache_add(&by_address, (uintptr_t)return_address, site);
    return site;
}

static uint32_t find_address(const void *return_address) {
    uint32_t site = site_cache_find(&by_address, (uintptr_t)return_address);
    return site ? site : add_address(return_address);
}

NOINLINE static uint32_t find_behind_wrapper(const void *return_address) {
    gradbus_site_finder find_site = atomic_load_explicit(&site_finder, memory_order_relaxed);
    uint32_t site = find_site ? find_site() : 0;
    if (site > SITE_UNKNOWN && site < sizeof texts)
        return site;
    /* Without a caller of a wrapper's, the address would be the interpreter's own. */
    return_address = caller ? caller : site ? NULL : return_address;
    return return_address ? find_address(return_address) : SITE_UNKNOWN;
}

uint32_t sites_find(const void *return_address) {
    return return_address && !atomic_load_explicit(&has_wrapper, memory_order_relaxed)
               ? find_address(return_address)
               : find_behind_wrapper(return_address);
}

const void *sites_enter(const void *return_address) {
    const void *outer = caller;
    caller = outer ? outer : return_address;
    return outer;
}

void sites_leave(const void **outer) {
    caller = *outer;
}

struct site_text sites_text_of_scope(void) {
    struct site_text site = {0};
    text_copy(site.chars, texts + sites_find(NULL), sizeof site.chars);
    return site;
}

COLD void sites_copy(uint32_t site, char table[static SITE_TABLE_BYTES], uint32_t *copied) {
    uint32_t end = site + (uint32_t)strlen(texts + site) + 1;
    memcpy(table + *copied, texts + *copied, end - *copied);
    *copied = end;
}
