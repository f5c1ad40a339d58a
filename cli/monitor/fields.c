#include "cli/monitor/fields.h"

void sort_array(json_t *array,
                int (*compare)(const json_t *a, const json_t *b, const void *context),
                const void *context) {
    for (size_t index = 1; index < json_array_size(array); index++) {
        json_t *element = json_array_get(array, index);
        size_t low = 0;
        for (size_t high = index; low < high;) {
            size_t middle = (low + high) / 2;
            if (compare(element, json_array_get(array, middle), context) < 0)
                high = middle;
            else
                low = middle + 1;
        }
        if (low < index && json_array_insert(array, low, element) == 0)
            json_array_remove(array, index + 1);
    }
}
