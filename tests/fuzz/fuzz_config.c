/* The configuration file and the key's text. What the daemon accepts is within its limits, and can
 * be written and read again. Nothing that a file names is opened or looked up. */
#include <string.h>
#include <sys/mman.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "daemon/config/file.h"
#include "daemon/config/keys.h"
#include "tests/fuzz/fake.h"
#include "tests/fuzz/libfuzzer.h"
#include "tests/fuzz/rng.h"

#define PATH "/proc/self/fd/100"
enum { FILE_FD = 100 };

static const char *const seeds[] = {
    "[daemon]\nsocket = run/a.sock\nsocket-mode = 660\nmemory-limit = 50%\nmetrics = [::1]:9477\n"
    "backing = posix\nengines = 3\nloop = epoll\ngpu-sharing = ipc\ngpu-staging = 1.5 MiB\n",
    "[cluster] # a\nnode = 'a#1' ; b\nlisten = 0.0.0.0:0\ncoordinator: head:7000\r\n"
    "Key_File = \"/a key\"\nheartbeat-limit = 2500ms\n",
    "[cluster]\netcd = https://a:2379/, HTTPS://[::1]:1\ncluster-name = lab\nkey-file = /a key\n",
    "[users]\nhost-memory = 4G\ngpu-memory = unlimited\nconnections = 100\n"
    "[user Ada]\ngroups = 2\n[user \"nobody\"]\ngroups = 1\n[user:7]\ndescriptors = 30\n",
    "\ufeff[daemon]\nsocket\u00a0= \u201c@a\u201d\n",
    "gradbus-key-1:000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f\n",
};

static const char *const words[] = {
    "\n[daemon]\n",
    "\n[cluster]\n",
    "\n[users]\n",
    "\n[user 1]\n",
    "9999999999",
    "1023.99",
    "0.001",
    "%",
    "K",
    "GiB",
    "T",
    "bytes",
    "ms",
    "min",
    "h",
    "off",
    "infinity",
    "\"",
    "'",
    " #",
    "~",
    "$",
    ";",
};

static int load(struct options *options, const void *text, size_t bytes) {
    CHECK(ftruncate(FILE_FD, 0) == 0 && pwrite(FILE_FD, text, bytes, 0) == (ssize_t)bytes,
          "cannot write the file");
    keys_set_defaults(options);
    return config_read(options, PATH);
}

static char *show(const struct options *options) {
    char *text = NULL;
    size_t bytes;
    FILE *stream = open_memstream(&text, &bytes);
    config_write(options, stream);
    fclose(stream);
    return text;
}

static void check_accepted(const struct options *options) {
    CHECK(options->socket_mode <= 0777 && options->engines >= 1 &&
              options->engines <= MAX_ENGINES && options->memory_limit_bytes > 0 &&
              options->memory_limit_bytes <= INT64_MAX && options->gpu_staging_bytes >= 64 * KIB &&
              options->gpu_staging_bytes <= 4 * GIB &&
              options->heartbeat_limit_ns >= 100 * NS_PER_MS &&
              options->heartbeat_limit_ns <= 24 * 3600 * NS_PER_S,
          "a setting is out of range");
    CLEANUP_FREE char *text = show(options);
    /* Sizes beyond any machine's are shown in units that a file does not take. And in invalid
     * UTF-8, taking out one invisible mark can join the halves of another. */
    if (strstr(text, " PiB\n") || strstr(text, " EiB\n") || strpbrk(text, "\xc2\xe2\xef"))
        return;
    struct options again;
    CHECK(load(&again, text, strlen(text)) == 0, "%s, in:\n%s", error_text(), text);
    CHECK(strcmp(again.socket, options->socket) == 0 &&
              strcmp(again.cluster.node, options->cluster.node) == 0 &&
              strcmp(again.cluster.key_file, options->cluster.key_file) == 0 &&
              strcmp(again.cluster.etcd.urls, options->cluster.etcd.urls) == 0 &&
              strcmp(again.cluster.listen.host, options->cluster.listen.host) == 0 &&
              again.quotas.exception_count == options->quotas.exception_count,
          "this does not give the same settings:\n%s", text);
    options_deinit(&again);
}

int LLVMFuzzerInitialize(UNUSED int *argc, UNUSED char ***argv) {
    unsetenv("XDG_RUNTIME_DIR");
    CLEANUP_CLOSE int fd = memfd_create("gradbus.conf", 0);
    CHECK(dup2(fd, FILE_FD) == FILE_FD, "cannot create the file");
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct options options;
    if (load(&options, data, size) == 0)
        check_accepted(&options);
    else
        CHECK(strncmp(error_text(), PATH, strlen(PATH)) == 0, "%s names no file", error_text());
    settings_check(&options.cluster, "");
    options_deinit(&options);

    CLEANUP_FREE char *raw = calloc(1, size + 1);
    char *text = malloc(2 * size + 1);
    if (size)
        memcpy(raw, data, size);
    text_decode(raw, size, text);
    key_parse("the key", text, &(struct key){0});
    free(text);
    return 0;
}

static size_t insert(uint8_t *data, size_t size, size_t capacity, size_t at, const char *word) {
    size_t length = strnlen(word, capacity - size);
    memmove(data + at + length, data + at, size - at);
    memcpy(data + at, word, length);
    return size + length;
}

static size_t widen(uint8_t *data, size_t size) {
    for (size_t index = size; index--;) {
        data[2 * index + 2] = data[index];
        data[2 * index + 3] = 0;
    }
    data[0] = 0xff;
    data[1] = 0xfe;
    return 2 * size + 2;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    static size_t seeded;
    if (seeded < ARRAY_LENGTH(seeds))
        return insert(data, 0, capacity, 0, seeds[seeded++]);
    struct rng rng = {seed};
    size_t at = rng_below(&rng, size + 1);
    uint64_t choice = rng_below(&rng, 64);
    if (choice == 0 && 2 * size + 2 <= capacity)
        return widen(data, size);
    if (choice == 1)
        return insert(data, 0, capacity, 0, seeds[rng_below(&rng, ARRAY_LENGTH(seeds))]);
    if (choice < 20)
        return insert(data, size, capacity, at, words[rng_below(&rng, ARRAY_LENGTH(words))]);
    if (choice < 22 && size && at < size) {
        size_t length = rng_bits(&rng, 13) % (capacity - size + 1);
        memmove(data + at + length, data + at, size - at);
        memset(data + at, data[at + length], length);
        return size + length;
    }
    return LLVMFuzzerMutate(data, size, capacity);
}
