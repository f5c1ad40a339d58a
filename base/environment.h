/* Environment variables. One that is empty counts as unset. */
#pragma once

#include <stdlib.h>

#include "base/parse.h"

static inline const char *environment_text(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Leaves *on as it is if the variable is unset. */
static inline int environment_switch(const char *name, int *on) {
    const char *text = environment_text(name);
    return text ? parse_switch(name, text, on) : 0;
}
