#include "model/pool.h"

#include <stdlib.h>

struct pool *pool_new(void)
{
    struct pool *pool = xcalloc(1, sizeof *pool);
    pool->references = 1;
    return pool;
}

struct pool *pool_hold(struct pool *pool)
{
    if (pool)
        pool->references++;
    return pool;
}

void pool_drop(struct pool *pool)
{
    if (!pool || --pool->references > 0)
        return;
    arena_free(&pool->arena);
    free(pool);
}
