/* An intrusive, circular, doubly linked list. The head is a link that belongs to no element. */
#pragma once

#include <stdbool.h>

#include "base/macros.h"

struct list {
    struct list *next, *previous;
};

static inline void list_init(struct list *link) {
    link->next = link->previous = link;
}

static inline bool list_is_empty(const struct list *head) {
    return head->next == head;
}

/* Inserts `link` before `place`: at the end, if that is the head. */
static inline void list_append(struct list *place, struct list *link) {
    link->next = place;
    link->previous = place->previous;
    place->previous->next = link;
    place->previous = link;
}

/* Harmless on a link that is initialised but in no list. */
static inline void list_remove(struct list *link) {
    link->previous->next = link->next;
    link->next->previous = link->previous;
    list_init(link);
}

/* Removes the first link, or returns NULL. */
static inline struct list *list_pop(struct list *head) {
    struct list *link = head->next;
    if (link == head)
        return NULL;
    head->next = link->next;
    link->next->previous = head;
    list_init(link);
    return link;
}

/* Takes `link` out of its list, and inserts it before `place`. */
static inline void list_move(struct list *place, struct list *link) {
    list_remove(link);
    list_append(place, link);
}

/* The same for all the links of another list, in their order. */
static inline void list_move_all(struct list *place, struct list *head) {
    for (struct list *link; (link = list_pop(head));)
        list_append(place, link);
}

/* The body may remove the current link, but no other. */
// NOLINTBEGIN(bugprone-macro-parentheses): `link` is being declared
#define LIST_FOR_EACH(link, head)                                                         \
    for (struct list *link = (head)->next, *link##_next = (link)->next; (link) != (head); \
         (link) = link##_next, link##_next = (link)->next)
/* The same over the elements, whose member `link` is in the list. */
#define LIST_FOR_EACH_OF(type, name, head)                                  \
    for (type *name = CONTAINER_OF((head)->next, type, link), *name##_next; \
         &(name)->link != (head) &&                                         \
         (name##_next = CONTAINER_OF((name)->link.next, type, link), true); \
         (name) = name##_next)
// NOLINTEND(bugprone-macro-parentheses)
