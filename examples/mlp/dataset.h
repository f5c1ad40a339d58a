/* Fashion-MNIST (Zalando Research, MIT licence), read from its gzipped IDX files. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PIXELS = 28 * 28, CLASSES = 10 };

struct dataset {
    size_t count;
    uint8_t *images, *labels;
};

/* `part` is "train" or "t10k". Prints the reason for a failure. */
bool dataset_load(struct dataset *dataset, const char *directory, const char *part);
void dataset_free(struct dataset *dataset);
