/* A hash table from nonzero 64-bit keys to 32-bit numbers. It lets a walk over a value keep notes at a cost that
 * depends on the value and not on the heap around it. All zeros is an empty table. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct ref_map {
    struct ref_slot *slots;
    size_t count, capacity;
};

/* Returns 0 for a key that was never put. */
uint32_t ref_map_get(const struct ref_map *map, uint64_t key);
void ref_map_put(struct ref_map *map, uint64_t key, uint32_t number);
void ref_map_free(struct ref_map *map);
