#include "daemon/cluster/key.h"

#include <sodium.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>

#include "base/cleanup.h"
#include "base/error.h"

#define FAMILY "gradbus-key-"
#define PREFIX FAMILY "1:"

enum { DIGITS = 2 * KEY_BYTES, MOST_FILE_BYTES = 1024 };

_Static_assert(sizeof PREFIX + DIGITS <= KEY_TEXT_BYTES, "a key's text must fit");

static int start_sodium(void) {
    return sodium_init() < 0 ? ERROR(GRADBUS_ESYSTEM, "cannot initialise libsodium") : 0;
}

int key_generate(char text[static KEY_TEXT_BYTES]) {
    int status = start_sodium();
    if (status < 0)
        return status;
    struct key key;
    randombytes_buf(&key, sizeof key);
    memcpy(text, PREFIX, sizeof PREFIX);
    sodium_bin2hex(text + strlen(PREFIX), DIGITS + 1, key.bytes, sizeof key.bytes);
    sodium_memzero(&key, sizeof key);
    return 0;
}

int key_parse(const char *what, const char *text, struct key *key) {
    int status = start_sodium();
    if (status < 0)
        return status;
    if (strncmp(text, FAMILY, strlen(FAMILY)) != 0)
        return ERROR(GRADBUS_EINVAL, "%s holds no gradbus key; make one with 'gradbus keygen FILE'",
                     what);
    if (strncmp(text, PREFIX, strlen(PREFIX)) != 0)
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "%s holds a key in a format that this release does not know; upgrade gradbus",
                     what);
    const char *digits = text + strlen(PREFIX);
    const char *end = digits;
    size_t bytes = 0;
    if (sodium_hex2bin(key->bytes, KEY_BYTES, digits, strlen(digits), NULL, &bytes, &end) < 0 ||
        bytes != KEY_BYTES || end[strspn(end, " \t\r\n")])
        return ERROR(GRADBUS_EINVAL,
                     "%s holds a damaged key: %d hexadecimal digits must follow \"" PREFIX "\"",
                     what, DIGITS);
    return 0;
}

int key_read(const char *path, struct key *key) {
    /* Non-blocking, or opening a FIFO would wait for a writer. */
    CLEANUP_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    struct stat file;
    if (fd < 0 && errno == EACCES)
        return ERROR(GRADBUS_EDENIED,
                     "cannot open the key file %s: Permission denied; it must belong to user %u",
                     path, geteuid());
    if (fd < 0 || fstat(fd, &file) < 0)
        return ERROR_SYSTEM(errno, "cannot open the key file %s", path);
    if (!S_ISREG(file.st_mode))
        return ERROR(GRADBUS_EINVAL, "the key file %s is not a regular file", path);
    if (file.st_mode & (S_IRGRP | S_IWGRP | S_IROTH | S_IWOTH))
        return ERROR(GRADBUS_EDENIED,
                     "other users can read or write the key file %s (mode %03o); run: chmod 600 %s",
                     path, file.st_mode & 0777, path);
    char text[MOST_FILE_BYTES + 1] = "";
    if (read(fd, text, MOST_FILE_BYTES) < 0)
        return ERROR_SYSTEM(errno, "cannot read the key file %s", path);
    int status = key_parse(path, text, key);
    sodium_memzero(text, sizeof text);
    return status;
}
