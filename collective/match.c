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
    FIELD_TAG
};

enum { MOST_PARTIES = 4 };

struct party {
    uint64_t value;
    struct rank_set ranks;
};

static uint64_t field_value(const struct descriptor *descriptor, enum field field) {
    switch (field) {
    case FIELD_REFUSAL:
        return descriptor->flags & DESCRIPTOR_REFUSED ? descriptor->count : REFUSAL_NONE;
    case FIELD_KIND:
        return descriptor->kind;
    case FIELD_DTYPE:
        return descriptor->dtype;
    case FIELD_COUNT:
        return descriptor->count;
    case FIELD_OP:
        return descriptor->op;
    case FIELD_ROOT:
        return (uint32_t)descriptor->root;
    case FIELD_MEMORY:
        return descriptor->tag & TAG_GPU;
    default:
        return descriptor->tag;
    }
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
    case FIELD_ROOT:
        text_append(text, " passed root %" PRIu64, value);
        break;
    default:
        text_append(text, " named tensors that hash to %08" PRIx32, (uint32_t)value);
    }
}

/* Groups the ranks by their value. Returns how many parties there are, or one more than fit. */
static size_t find_parties(const struct descriptor *descriptors, uint32_t ranks, enum field field,
                           struct party parties[static MOST_PARTIES]) {
    size_t count = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        uint64_t value = field_value(&descriptors[rank], field);
        if (field == FIELD_REFUSAL && !(descriptors[rank].flags & DESCRIPTOR_REFUSED))
            continue;
        size_t index = 0;
        while (index < MIN(count, MOST_PARTIES) && parties[index].value != value)
            index++;
        count = MAX(count, index + 1);
        if (index < MOST_PARTIES) {
            parties[index].value = value;
            rank_set_add(&parties[index].ranks, rank);
        }
    }
    return count;
}

static void sort_by_size(struct party *parties, size_t count) {
    for (size_t sorted = 1; sorted < count; sorted++) {
        struct party party = parties[sorted];
        size_t at = sorted;
        for (; at && rank_set_count(&parties[at - 1].ranks) > rank_set_count(&party.ranks); at--)
            parties[at] = parties[at - 1];
        parties[at] = party;
    }
}

void match_explain(const struct descriptor *descriptors, const struct roster *roster,
                   struct text *text) {
    for (enum field field = FIELD_REFUSAL; field <= FIELD_TAG; field++) {
        struct party parties[MOST_PARTIES] = {0};
        size_t count = find_parties(descriptors, roster->size, field, parties);
        if (count < (field == FIELD_REFUSAL ? 1 : 2))
            continue;
        sort_by_size(parties, MIN(count, MOST_PARTIES));
        for (size_t index = 0; index < MIN(count, MOST_PARTIES); index++) {
            text_append(text, "%s", index ? ", " : "");
            roster_describe(roster, &parties[index].ranks, text);
            describe_value(field, parties[index].value, text);
        }
        if (count > MOST_PARTIES)
            text_append(text, ", and others differ again");
        return;
    }
}

NOINLINE void match_name_operation(const struct channel_map *map, uint64_t sequence, uint32_t kind,
                                   struct text *text) {
    const struct roster *roster = map->roster;
    uint32_t channel = map->index;
    text_append(text, "%s #%" PRIu64, kind_name(kind), sequence_number(sequence));
    if (roster->pair.is_one) {
        text_append(text, " from rank %u to rank %u", roster->pair.ranks[channel % 2],
                    roster->pair.ranks[!(channel % 2)]);
        channel /= 2;
    }
    text_append(text, " on ");
    if (channel)
        text_append(text, "channel %u of ", channel);
    text_append(text, "group \"%s\"", roster->name);
}
