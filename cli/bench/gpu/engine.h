/* Finds out which GPU engine this process's group has. */
#pragma once

#include <stddef.h>

/* Gives "unknown" if the choice was automatic and no daemon shows it. */
void engine_find(char *name, size_t capacity);
