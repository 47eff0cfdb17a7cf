#include "base/memory.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void *present(void *memory)
{
    if (!memory)
        out_of_memory();
    return memory;
}

void *xmalloc(size_t size)
{
    return present(malloc(size ? size : 1));
}

void *xcalloc(size_t count, size_t size)
{
    return present(calloc(count ? count : 1, size));
}

static void advise(char *memory, size_t bytes, int advice)
{
    size_t lead = (uintptr_t)memory % (size_t)sysconf(_SC_PAGESIZE);
    madvise(memory - lead, lead + bytes, advice);
}

/* The kernel maps pages in one go at half the cost of a fault for each, and huge pages make each later walk quicker. */
void *xcalloc_resident(size_t count, size_t size)
{
    enum { POPULATE_WRITE = 23 }; /* Linux takes this advice from 5.14. */
    char *memory = xcalloc(count, size);
    if (count * size >= 4 << 20)
        advise(memory, count * size, MADV_HUGEPAGE);
    if (count * size >= 1 << 20)
        advise(memory, count * size, POPULATE_WRITE);
    return memory;
}

void *try_realloc(void *old, size_t count, size_t size)
{
    enum { HUGE_ENOUGH = 16 << 20 };
    char *memory = reallocarray(old, count ? count : 1, size);
    if (!memory && count < HUGE_ENOUGH / size) /* No file is to blame for so little. */
        out_of_memory();
    if (memory && count * size >= HUGE_ENOUGH) /* Page faults would take a third of a large pickle's time. */
        advise(memory, count * size, MADV_HUGEPAGE);
    return memory;
}

void *xrealloc(void *old, size_t count, size_t size)
{
    return present(try_realloc(old, count, size));
}

char *xstrdup(const char *text)
{
    return present(strdup(text));
}

char *xstrndup(const char *text, size_t length)
{
    return present(strndup(text, length));
}

char *xformat(const char *format, ...)
{
    char *text;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    return present(length < 0 ? NULL : text);
}

void *vec_grow(void *at, size_t *capacity, size_t size)
{
    size_t wanted = *capacity ? *capacity * 2 : 4;
    void *grown = xrealloc(at, wanted, size);
    *capacity = wanted;
    return grown;
}
