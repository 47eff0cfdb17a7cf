/* A pool is an arena with a count of its users. Models share most of their records, and each record names the pool
 * that it lives in. A NULL pool stands for memory that outlives every model. Safe from any thread. */
#pragma once

#include <stdatomic.h>

#include "base/arena.h"

struct pool {
    atomic_size_t references;
    struct arena arena;
};

struct pool *pool_new(void) NEVER_NULL;
struct pool *pool_hold(struct pool *pool);
void pool_drop(struct pool *pool);
