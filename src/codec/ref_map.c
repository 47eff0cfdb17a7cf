#include "codec/ref_map.h"

#include <assert.h>

#include "base/memory.h"

struct ref_slot {
    uint64_t key;
    uint32_t number;
};

static struct ref_slot *find_slot(const struct ref_map *map, uint64_t key)
{
    static const char anchor; /* Its address is random, so a file cannot choose keys that collide. */
    uint64_t hash = (key ^ (uintptr_t)&anchor) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15;
    for (size_t i = hash >> 32;; i++) {
        struct ref_slot *slot = &map->slots[i & (map->capacity - 1)];
        if (!slot->key || slot->key == key)
            return slot;
    }
}

static void grow(struct ref_map *map)
{
    struct ref_map old = *map;
    map->capacity = old.capacity ? 2 * old.capacity : 16;
    map->slots = xcalloc(map->capacity, sizeof *map->slots);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].key)
            *find_slot(map, old.slots[i].key) = old.slots[i];
    free(old.slots);
}

uint32_t ref_map_get(const struct ref_map *map, uint64_t key)
{
    return map->count ? find_slot(map, key)->number : 0;
}

void ref_map_put(struct ref_map *map, uint64_t key, uint32_t number)
{
    assert(key);
    if (map->count >= map->capacity / 4 * 3)
        grow(map);
    struct ref_slot *slot = find_slot(map, key);
    map->count += !slot->key;
    *slot = (struct ref_slot){.key = key, .number = number};
}

void ref_map_free(struct ref_map *map)
{
    free(map->slots);
    *map = (struct ref_map){0};
}
