/* Allocation that never returns NULL, and growing arrays. Sizes taken from a file are checked against limits.h
 * first, so running out of memory is the machine's fault: the allocation then jumps, as unwind.h describes.
 * A vector, buffer, map or arena that fails to grow stays as it was. */
#pragma once

#include <stdlib.h>

#include "base/unwind.h"

#define NEVER_NULL __attribute__((returns_nonnull, warn_unused_result))

void *xmalloc(size_t size) NEVER_NULL;
void *xcalloc(size_t count, size_t size) NEVER_NULL;
/* For an array of which every page is about to be written, or which will be read at random. */
void *xcalloc_resident(size_t count, size_t size) NEVER_NULL;
void *xrealloc(void *old, size_t count, size_t size) NEVER_NULL;
/* The exception, for a caller that can name the file which asked for so much: it returns NULL, and leaves `old` as it
 * was, if 16 MiB or more cannot be had. */
void *try_realloc(void *old, size_t count, size_t size);
char *xstrdup(const char *text) NEVER_NULL;
char *xstrndup(const char *text, size_t length) NEVER_NULL;
char *xformat(const char *format, ...) PRINTF_LIKE(1) NEVER_NULL;

/* A growing array; all zeros is an empty one. A push may move the elements. */
#define VEC(type)               \
    struct {                    \
        type *at;               \
        size_t count, capacity; \
    }

void *vec_grow(void *at, size_t *capacity, size_t size) NEVER_NULL;

#define vec_push(vec, ...)                                                        \
    do {                                                                          \
        if ((vec)->count == (vec)->capacity)                                      \
            (vec)->at = vec_grow((vec)->at, &(vec)->capacity, sizeof *(vec)->at); \
        (vec)->at[(vec)->count] = (__VA_ARGS__);                                  \
        (vec)->count++;                                                           \
    } while (0)

/* `it` points at each element in turn. */
#define vec_each(it, vec) for (__typeof__((vec)->at + 0) it = (vec)->at; it && it < (vec)->at + (vec)->count; it++)
#define vec_sort(vec, compare) ((vec)->count ? qsort((vec)->at, (vec)->count, sizeof *(vec)->at, compare) : (void)0)
#define vec_free(vec) (free((vec)->at), (vec)->at = NULL, (vec)->count = (vec)->capacity = 0)
