#include "dataset.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

enum { UNSIGNED_BYTES = 0x800, MOST_ITEMS = 1000000 };

/* The header is a type with the number of dimensions, then the dimensions, all big-endian. */
static uint8_t *read_items(gzFile file, unsigned dimensions, size_t item_bytes, size_t *count) {
    uint32_t header[4];
    if (gzfread(header, sizeof *header, 1 + dimensions, file) != 1 + dimensions ||
        ntohl(header[0]) != (UNSIGNED_BYTES | dimensions))
        return NULL;
    size_t found_bytes = dimensions == 3 ? (size_t)ntohl(header[2]) * ntohl(header[3]) : 1;
    *count = ntohl(header[1]);
    if (found_bytes != item_bytes || !*count || *count > MOST_ITEMS)
        return NULL;
    uint8_t *items = malloc(*count * item_bytes);
    if (items && gzfread(items, item_bytes, *count, file) == *count)
        return items;
    free(items);
    return NULL;
}

static uint8_t *read_file(const char *directory, const char *part, bool has_images, size_t *count) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-%s-ubyte.gz", directory, part,
             has_images ? "images-idx3" : "labels-idx1");
    gzFile file = gzopen(path, "rb");
    if (!file) {
        fprintf(stderr, "cannot open %s; install dataset-fashion-mnist or pass --data\n", path);
        return NULL;
    }
    uint8_t *items = read_items(file, has_images ? 3 : 1, has_images ? PIXELS : 1, count);
    gzclose(file);
    if (!items)
        fprintf(stderr, "%s is cut short, or is not a Fashion-MNIST file\n", path);
    return items;
}

bool dataset_load(struct dataset *dataset, const char *directory, const char *part) {
    size_t label_count = 0;
    *dataset = (struct dataset){0};
    dataset->images = read_file(directory, part, true, &dataset->count);
    dataset->labels = dataset->images ? read_file(directory, part, false, &label_count) : NULL;
    bool is_valid = dataset->labels && label_count == dataset->count;
    for (size_t index = 0; is_valid && index < label_count; index++)
        is_valid = dataset->labels[index] < CLASSES;
    if (dataset->labels && !is_valid)
        fprintf(stderr, "the %s labels in %s do not fit the images\n", part, directory);
    if (!is_valid)
        dataset_free(dataset);
    return is_valid;
}

void dataset_free(struct dataset *dataset) {
    free(dataset->images);
    free(dataset->labels);
    *dataset = (struct dataset){0};
}
