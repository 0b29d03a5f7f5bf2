/* An intrusive, circular, doubly linked list. A node that is in no list points to itself. */
#ifndef RKV_COMMON_LIST_H
#define RKV_COMMON_LIST_H

#include <stdbool.h>
#include <stddef.h>

struct rkv_list {
    struct rkv_list *next, *previous;
};

#define RKV_CONTAINER(pointer, type, member)                                                       \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* The body may remove `node`, and no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `node` is a name being declared */
#define RKV_LIST_EACH(node, list)                                                                  \
    for (struct rkv_list *node = (list)->next, *node##_after = (node)->next; (node) != (list);     \
         (node) = node##_after, node##_after = (node)->next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void rkv_list_init(struct rkv_list *list)
{
    list->next = list->previous = list;
}

static inline bool rkv_list_empty(const struct rkv_list *list)
{
    return list->next == list;
}

static inline void rkv_list_append(struct rkv_list *list, struct rkv_list *node)
{
    node->previous = list->previous;
    node->next = list;
    list->previous->next = node;
    list->previous = node;
}

/* Harmless for a node that is in no list. */
static inline void rkv_list_remove(struct rkv_list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    rkv_list_init(node);
}

/* Removes and returns the first node, or NULL. */
static inline struct rkv_list *rkv_list_take(struct rkv_list *list)
{
    struct rkv_list *first = list->next;
    if (first == list)
        return NULL;
    list->next = first->next;
    first->next->previous = list;
    rkv_list_init(first);
    return first;
}

/* Moves all of `from` to the end of `list`. */
static inline void rkv_list_splice(struct rkv_list *list, struct rkv_list *from)
{
    if (rkv_list_empty(from))
        return;
    from->next->previous = list->previous;
    from->previous->next = list;
    list->previous->next = from->next;
    list->previous = from->previous;
    rkv_list_init(from);
}

#endif
