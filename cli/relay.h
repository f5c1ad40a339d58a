/* Passes a rank's output on in whole lines, so that ranks never write into each other's. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Standard output or standard error. A slow reader holds the ranks up, but not a request to stop.
 */
struct outlet {
    int fd;
    int stop_signals; /* readable while such a request is pending */
    bool is_stopping, is_stuck;
};

struct relay {
    int from; /* -1 once it is closed */
    struct outlet *to;
    char tag[16];
    char *held;
    size_t length, capacity;
};

/* Returns the end that the rank writes to, or -1 with errno set. */
int relay_open(struct relay *relay, struct outlet *to, const char *tag);
/* Reads once. False if there was nothing to read. */
bool relay_pump(struct relay *relay);
/* Passes on what is left, ending an unfinished line. */
void relay_close(struct relay *relay);
