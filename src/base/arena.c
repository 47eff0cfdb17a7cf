#include "base/arena.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/checked.h"

enum { FIRST_BLOCK = 1024, LARGEST_BLOCK = 1 << 20, ALIGNMENT = 8 };

struct arena_block {
    struct arena_block *older;
    _Alignas(ALIGNMENT) char bytes[];
};

struct arena_deferred {
    struct arena_deferred *older;
    void (*release)(void *);
    void *thing;
};

void *arena_alloc(struct arena *arena, size_t count, size_t size)
{
    size_t bytes;
    if (!checked_mul(count, size, &bytes) || bytes > SIZE_MAX / 2)
        out_of_memory();
    bytes = (bytes + ALIGNMENT - 1) & ~(size_t)(ALIGNMENT - 1);
    if (!arena->newest || bytes > arena->capacity - arena->used) {
        size_t capacity = arena->newest ? min_u64(arena->capacity * 2, LARGEST_BLOCK) : FIRST_BLOCK;
        if (capacity < bytes)
            capacity = bytes;
        struct arena_block *block = xcalloc(1, sizeof *block + capacity);
        block->older = arena->newest;
        *arena = (struct arena){.newest = block, .capacity = capacity, .deferred = arena->deferred};
    }
    arena->used += bytes;
    return arena->newest->bytes + arena->used - bytes;
}

void *arena_copy(struct arena *arena, const void *bytes, size_t size)
{
    void *copy = arena_alloc(arena, size, 1);
    return size ? memcpy(copy, bytes, size) : copy;
}

char *arena_strndup(struct arena *arena, const char *text, size_t length)
{
    return memcpy(arena_alloc(arena, length + 1, 1), text, length);
}

char *arena_strdup(struct arena *arena, const char *text)
{
    return text ? arena_strndup(arena, text, strlen(text)) : NULL;
}

char *arena_format(struct arena *arena, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, args) + 1;
    va_end(args);
    char *text = arena_alloc(arena, size, 1);
    va_start(args, format);
    vsnprintf(text, size, format, args);
    va_end(args);
    return text;
}

void arena_defer(struct arena *arena, void (*release)(void *), void *thing)
{
    struct arena_deferred *deferred = arena_new(arena, struct arena_deferred);
    *deferred = (struct arena_deferred){.older = arena->deferred, .release = release, .thing = thing};
    arena->deferred = deferred;
}

void arena_free(struct arena *arena)
{
    while (arena->deferred) {
        struct arena_deferred *deferred = arena->deferred;
        arena->deferred = deferred->older;
        deferred->release(deferred->thing);
    }
    while (arena->newest) {
        struct arena_block *block = arena->newest;
        arena->newest = block->older;
        free(block);
    }
    *arena = (struct arena){0};
}
