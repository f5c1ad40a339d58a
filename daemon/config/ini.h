/* Reads an INI file through inih, in the forms that editors and people give it. */
#pragma once

struct ini_entry {
    int line;
    const char *section; /* empty before the first */
    const char *key;     /* NULL for the line that starts a section */
    const char *value;   /* without its quotes and comment */
};

typedef int ini_listener(void *context, const struct ini_entry *entry);

/* Stops at the first failure, whose text then starts with "PATH:LINE: ". */
int ini_read(const char *path, ini_listener *listener, void *context);
