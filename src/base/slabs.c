#include "base/slabs.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

static struct {
    pthread_mutex_t lock;
    void *spare[MOST_SLABS]; /* the last was used last */
    int spare_count, made;
} slabs = {.lock = PTHREAD_MUTEX_INITIALIZER};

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
    pthread_mutex_lock(&slabs.lock);
    if (slabs.spare_count == 0 && slabs.made < MOST_SLABS)
        add_page();
    void *slab = slabs.spare_count ? slabs.spare[--slabs.spare_count] : NULL;
    pthread_mutex_unlock(&slabs.lock);
    return slab;
}

void slab_give_back(void *slab)
{
    pthread_mutex_lock(&slabs.lock);
    slabs.spare[slabs.spare_count++] = slab;
    pthread_mutex_unlock(&slabs.lock);
}
