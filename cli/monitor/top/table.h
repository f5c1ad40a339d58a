/* Lays a merged report with its trends out as a tree of jobs, groups and ranks. */
#pragma once

#include "cli/monitor/fields.h"
#include "cli/monitor/top/canvas.h"

enum order {
    ORDER_BYTES,
    ORDER_OPS,
    ORDER_LATENCY,
    ORDER_WAIT,
    ORDER_MEMORY,
    ORDER_NAME,
    ORDER_COUNT
};

extern const char *const order_names[ORDER_COUNT];

struct layout {
    enum order order;
    bool is_reversed, hides_ranks, shows_stacks;
};

/* Also sorts the report in place. */
void table_draw(json_t *report, const struct layout *layout, struct canvas *canvas);
