#include "collective/match.h"

#include <inttypes.h>

/* In the order in which a difference is best explained. */
enum field {
    FIELD_REFUSAL,
    FIELD_KIND,
    FIELD_DTYPE,
    FIELD_COUNT,
    FIELD_OP,
    FIELD_ROOT,
    FIELD_MEMORY,
    FIELD_CAPTURE,
    FIELD_ENGINE,
    FIELD_TAG
};

struct agreeing_ranks {
    uint64_t value;
    struct rank_set ranks;
};

static uint64_t field_value(const struct descriptor *descriptor, enum field field) {
    const uint64_t values[] = {
        [FIELD_REFUSAL] = descriptor->flags & DESCRIPTOR_REFUSED ? descriptor->count : REFUSAL_NONE,
        [FIELD_KIND] = descriptor->kind,
        [FIELD_DTYPE] = descriptor->dtype,
        [FIELD_COUNT] = descriptor->count,
        [FIELD_OP] = descriptor->op,
        [FIELD_ROOT] = descriptor->root,
        [FIELD_MEMORY] = descriptor->tag & TAG_GPU,
        [FIELD_CAPTURE] = descriptor->purpose == PURPOSE_CAPTURE,
        [FIELD_ENGINE] = descriptor->engine,
        [FIELD_TAG] = descriptor->tag,
    };
    return values[field];
}

static void describe_value(enum field field, uint64_t value, struct text *text) {
    switch (field) {
    case FIELD_REFUSAL:
        text_append(text, " passed %s", refusal_text(value));
        break;
    case FIELD_KIND:
        text_append(text, " called %s", kind_name(value));
        break;
    case FIELD_DTYPE:
        text_append(text, " passed type %s", value < DTYPE_COUNT ? dtype_names[value] : "unknown");
        break;
    case FIELD_COUNT:
        text_append(text, " passed %" PRIu64 " elements", value);
        break;
    case FIELD_OP:
        text_append(text, " passed operator %s",
                    value < OP_COUNT           ? op_names[value]
                    : value == OP_WEIGHTED_SUM ? "weighted sum"
                                               : "unknown");
        break;
    case FIELD_MEMORY:
        text_append(text, " passed %s memory", value ? "GPU" : "host");
        break;
    case FIELD_CAPTURE:
        text_append(text, value ? " captured it in a CUDA graph" : " called it outside a capture");
        break;
    case FIELD_ENGINE:
        text_append(text, " asked for the GPU engine \"%s\"", gpu_engine_name((unsigned)value));
        break;
    case FIELD_ROOT:
        text_append(text, " passed root %" PRIu64, value);
        break;
    default:
        text_append(text, " named tensors that hash to %08" PRIx32, (uint32_t)value);
    }
}

/* Groups the ranks by their value. Returns how many sides there are, or one more than fit. */
static size_t find_sides(const struct descriptor *descriptors, uint32_t ranks, enum field field,
                         struct agreeing_ranks sides[static MOST_SIDES]) {
    size_t count = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        uint64_t value = field_value(&descriptors[rank], field);
        if (field == FIELD_REFUSAL && !(descriptors[rank].flags & DESCRIPTOR_REFUSED))
            continue;
        size_t index = 0;
        while (index < MIN(count, MOST_SIDES) && sides[index].value != value)
            index++;
        count = MAX(count, index + 1);
        if (index < MOST_SIDES) {
            sides[index].value = value;
            rank_set_add(&sides[index].ranks, rank);
        }
    }
    return count;
}

static void sort_by_size(struct agreeing_ranks *sides, size_t count) {
    for (size_t sorted = 1; sorted < count; sorted++) {
        struct agreeing_ranks side = sides[sorted];
        size_t at = sorted;
        for (; at && rank_set_count(&sides[at - 1].ranks) > rank_set_count(&side.ranks); at--)
            sides[at] = sides[at - 1];
        sides[at] = side;
    }
}

static uint32_t lowest_of(const struct rank_set *ranks) {
    uint32_t rank = 0;
    while (!rank_set_has(ranks, rank))
        rank++;
    return rank;
}

struct sides match_explain(const struct descriptor *descriptors,
                           const struct group_page *group_page, struct text *text) {
    struct sides found = {0};
    for (enum field field = FIELD_REFUSAL; field <= FIELD_TAG; field++) {
        struct agreeing_ranks sides[MOST_SIDES] = {0};
        size_t count = find_sides(descriptors, group_page->size, field, sides);
        if (count < (field == FIELD_REFUSAL ? 1 : 2))
            continue;
        sort_by_size(sides, MIN(count, MOST_SIDES));
        for (size_t index = 0; index < MIN(count, MOST_SIDES); index++) {
            text_append(text, "%s", index ? ", " : "");
            group_page_describe(group_page, &sides[index].ranks, text);
            describe_value(field, sides[index].value, text);
            found.ranks[found.count++] = lowest_of(&sides[index].ranks);
        }
        if (count > MOST_SIDES)
            text_append(text, ", and others differ again");
        /* Against a refusal, the first rank with a valid call stands for the others. */
        for (uint32_t rank = 0; found.count == 1 && rank < group_page->size; rank++)
            if (!(descriptors[rank].flags & DESCRIPTOR_REFUSED))
                found.ranks[found.count++] = rank;
        break;
    }
    return found;
}

void match_explain_sites(const struct sides *sides, const struct group_page *group_page,
                         struct text *text) {
    bool is_first = true;
    for (size_t index = 0; index < sides->count; index++) {
        if (!*sides->sites[index].chars)
            continue;
        uint32_t rank = sides->ranks[index];
        text_append(text, is_first ? "; rank %u called it" : ", rank %u",
                    group_page ? group_page_title(group_page, rank) : rank);
        call_site_append(sides->sites[index], text);
        is_first = false;
    }
}

COLD void match_explain_here(const struct descriptor *descriptors, const struct channel_map *map,
                             uint64_t sequence, struct text *text) {
    struct sides sides = match_explain(descriptors, map->group_page, text);
    for (size_t index = 0; index < sides.count; index++)
        sides.sites[index] = call_site_of(map, sides.ranks[index], sequence);
    match_explain_sites(&sides, map->group_page, text);
}

bool match_explain_replays(const struct descriptor *descriptors,
                           const struct group_page *group_page, struct text *text) {
    if (descriptors->recv != REPLAY_MARK)
        return false;
    struct rank_set others = {0};
    for (uint32_t rank = 1; rank < group_page->size; rank++)
        if (descriptors[rank].send != descriptors->send)
            rank_set_add(&others, rank);
    if (!rank_set_count(&others))
        return false;
    group_page_describe(group_page, &others, text);
    text_append(text, " replayed another CUDA graph than rank 0");
    return true;
}

NOINLINE void match_name_operation(const struct channel_map *map, uint64_t sequence, uint32_t kind,
                                   struct text *text) {
    const struct group_page *group_page = map->group_page;
    uint32_t channel = map->index;
    text_append(text, "%s #%" PRIu64, kind_name(kind), sequence_number(sequence));
    if (group_page->pair.is_one) {
        text_append(text, " from rank %u to rank %u", group_page->pair.ranks[channel % 2],
                    group_page->pair.ranks[!(channel % 2)]);
        channel /= 2;
    }
    text_append(text, " on ");
    if (channel)
        text_append(text, "channel %u of ", channel);
    text_append(text, "group \"%s\"", group_page->name);
}
