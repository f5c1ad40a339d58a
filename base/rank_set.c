#include "base/rank_set.h"

enum { SHORTEST_RUN = 4, MOST_ITEMS = 12 };

uint32_t rank_set_count(const struct rank_set *set) {
    uint32_t count = 0;
    for (size_t word = 0; word < ARRAY_LENGTH(set->words); word++)
        count += (uint32_t)__builtin_popcountll(set->words[word]);
    return count;
}

void rank_set_describe(const struct rank_set *set, struct text *text) {
    uint32_t left = rank_set_count(set);
    text_append(text, left == 1 ? "rank " : "ranks ");
    for (uint32_t rank = 0, items = 0; left; rank++) {
        if (!rank_set_has(set, rank))
            continue;
        if (items == MOST_ITEMS) {
            text_append(text, " and %u more", left);
            return;
        }
        uint32_t run = 1;
        while (run < left && rank_set_has(set, rank + run))
            run++;
        if (run < SHORTEST_RUN)
            run = 1;
        left -= run;
        if (items++)
            text_append(text, left ? ", " : " and ");
        text_append(text, "%u", rank);
        rank += run - 1;
        if (run > 1)
            text_append(text, "-%u", rank);
    }
}
