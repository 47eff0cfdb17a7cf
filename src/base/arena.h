/* Memory for things that die together. All zeros is an empty arena. Not for several threads at once. */
#pragma once

#include "base/memory.h"

struct arena {
    struct arena_block *newest;
    size_t used, capacity;
    struct arena_deferred *deferred; /* The newest is first. */
};

/* Zeroed, and aligned for any integer or pointer. */
void *arena_alloc(struct arena *arena, size_t count, size_t size) NEVER_NULL;
void *arena_copy(struct arena *arena, const void *bytes, size_t size) NEVER_NULL;
char *arena_strndup(struct arena *arena, const char *text, size_t length) NEVER_NULL;
/* NULL for NULL. */
char *arena_strdup(struct arena *arena, const char *text);
char *arena_format(struct arena *arena, const char *format, ...) PRINTF_LIKE(2) NEVER_NULL;
/* Ties a resource to the arena: arena_free calls release(thing), newest first, while the memory is still there. */
void arena_defer(struct arena *arena, void (*release)(void *), void *thing);
void arena_free(struct arena *arena);

#define arena_new(arena, type) ((type *)arena_alloc(arena, 1, sizeof(type)))
