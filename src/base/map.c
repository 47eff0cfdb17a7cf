#include "base/map.h"

#include <stdint.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"

struct map_slot {
    const void *scope, *value;
    const char *key;
    uint64_t hash;
};

static uint64_t hash_key(const void *scope, const char *key)
{
    static const char anchor; /* Its address is random, so a file cannot choose names that collide. */
    return XXH3_64bits_withSeed(key, strlen(key), (uintptr_t)scope ^ (uintptr_t)&anchor);
}

static struct map_slot *find_slot(const struct map *map, const void *scope, const char *key, uint64_t hash)
{
    for (size_t i = hash;; i++) {
        struct map_slot *slot = &map->slots[i & (map->capacity - 1)];
        if (!slot->key || (slot->hash == hash && slot->scope == scope && strcmp(slot->key, key) == 0))
            return slot;
    }
}

static void grow(struct map *map)
{
    struct map old = *map;
    size_t capacity = old.capacity ? old.capacity * 2 : 16;
    map->slots = xcalloc(capacity, sizeof *map->slots);
    map->capacity = capacity;
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].key)
            *find_slot(map, old.slots[i].scope, old.slots[i].key, old.slots[i].hash) = old.slots[i];
    free(old.slots);
}

void *map_get_in(const struct map *map, const void *scope, const char *key)
{
    return map->count ? (void *)find_slot(map, scope, key, hash_key(scope, key))->value : NULL;
}

void map_put_in(struct map *map, const void *scope, const char *key, const void *value)
{
    if (map->count >= map->capacity / 4 * 3)
        grow(map);
    uint64_t hash = hash_key(scope, key);
    struct map_slot *slot = find_slot(map, scope, key, hash);
    map->count += !slot->key;
    *slot = (struct map_slot){.scope = scope, .key = key, .hash = hash, .value = value};
}

void *map_get(const struct map *map, const char *key)
{
    return map_get_in(map, NULL, key);
}

void map_put(struct map *map, const char *key, const void *value)
{
    map_put_in(map, NULL, key, value);
}

void map_remove(struct map *map, const char *key)
{
    struct map_slot *slot = map->count ? find_slot(map, NULL, key, hash_key(NULL, key)) : NULL;
    if (!slot || !slot->key)
        return;
    /* Later keys of the same run move back, so that no probe ends early at the hole. */
    size_t mask = map->capacity - 1, hole = (size_t)(slot - map->slots);
    for (size_t i = (hole + 1) & mask; map->slots[i].key; i = (i + 1) & mask) {
        if (((i - map->slots[i].hash) & mask) >= ((i - hole) & mask)) {
            map->slots[hole] = map->slots[i];
            hole = i;
        }
    }
    map->slots[hole] = (struct map_slot){0};
    map->count--;
}

void map_free(struct map *map)
{
    free(map->slots);
    *map = (struct map){0};
}
