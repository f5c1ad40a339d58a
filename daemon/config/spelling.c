#include "daemon/config/spelling.h"

#include <ctype.h>
#include <string.h>

#include "base/macros.h"

enum { LONGEST_NAME = 32 };

static int fold(char letter) {
    return letter == '_' || letter == ' ' ? '-' : tolower((unsigned char)letter);
}

static size_t distance(const char *typed, const char *name) {
    size_t length = strnlen(name, LONGEST_NAME);
    size_t row[LONGEST_NAME + 1] = {0};
    for (size_t column = 0; column <= length; column++)
        row[column] = column;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t column = 1; column <= length; column++) {
            size_t replaced = diagonal + (fold(*typed) != fold(name[column - 1]));
            diagonal = row[column];
            row[column] = MIN(replaced, MIN(row[column], row[column - 1]) + 1);
        }
    }
    return row[length];
}

bool spelling_matches(const char *typed, const char *name) {
    return distance(typed, name) == 0;
}

size_t spelling_nearest(const char *typed, const char *const *names, size_t count) {
    size_t nearest = 0;
    for (size_t index = 1; index < count; index++)
        if (distance(typed, names[index]) < distance(typed, names[nearest]))
            nearest = index;
    return nearest;
}
