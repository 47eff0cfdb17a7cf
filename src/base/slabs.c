#include "base/slabs.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/lock.h"

enum { HUGE_PAGE = 2 << 20 };

static struct {
    struct lock lock;
    void *spare[MOST_SLABS]; /* The most recently used is last. */
    int spare_count, made;
} slabs = {.lock = LOCK_INITIALIZER(LOCK_SLABS)};

static void add_page(void)
{
    char *page = aligned_alloc(HUGE_PAGE, HUGE_PAGE);
    if (!page)
        return;
    madvise(page, HUGE_PAGE, MADV_HUGEPAGE);
    for (size_t at = 0; at < HUGE_PAGE; at += SLAB_BYTES, slabs.made++)
        slabs.spare[slabs.spare_count++] = page + at;
}

void *slab_take(void)
{
    lock_take(&slabs.lock);
    if (slabs.spare_count == 0 && slabs.made < MOST_SLABS)
        add_page();
    void *slab = slabs.spare_count ? slabs.spare[--slabs.spare_count] : NULL;
    lock_release(&slabs.lock);
    return slab;
}

void slab_give_back(void *slab)
{
    lock_take(&slabs.lock);
    slabs.spare[slabs.spare_count++] = slab;
    lock_release(&slabs.lock);
}
