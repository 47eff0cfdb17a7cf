#include "base/map.h"

#include <stdint.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"

/* The pairs lie one after another, so that only the small slots are ever empty. */
struct map_pair {
    const void *scope, *value;
    const char *key;
};

struct map_slot {
    uint32_t hash;
    uint32_t number; /* of its pair, from 1; 0 if it is empty */
};

static uint32_t hash_key(const void *scope, const char *key)
{
    static const char anchor; /* Its address is random, so a file cannot choose names that collide. */
    return (uint32_t)XXH3_64bits_withSeed(key, strlen(key), (uintptr_t)scope ^ (uintptr_t)&anchor);
}

static struct map_slot *find_slot(const struct map *map, const void *scope, const char *key, uint32_t hash)
{
    for (size_t i = hash;; i++) {
        struct map_slot *slot = &map->slots[i & (map->capacity - 1)];
        const struct map_pair *pair = slot->number && slot->hash == hash ? &map->pairs[slot->number - 1] : NULL;
        if (!slot->number || (pair && pair->scope == scope && strcmp(pair->key, key) == 0))
            return slot;
    }
}

static size_t most_pairs(size_t capacity)
{
    return capacity / 4 * 3;
}

void map_reserve(struct map *map, size_t count)
{
    if (count <= most_pairs(map->capacity))
        return;
    if (count > INT32_MAX)
        out_of_memory();
    size_t capacity = 16;
    while (most_pairs(capacity) < count)
        capacity *= 2;
    map->pairs = xrealloc(map->pairs, most_pairs(capacity), sizeof *map->pairs);
    struct map_slot *slots = xcalloc_resident(capacity, sizeof *slots);
    for (size_t i = 0; i < map->capacity; i++) {
        if (!map->slots[i].number)
            continue;
        size_t place = map->slots[i].hash & (capacity - 1);
        while (slots[place].number)
            place = (place + 1) & (capacity - 1);
        slots[place] = map->slots[i];
    }
    free(map->slots);
    map->slots = slots;
    map->capacity = capacity;
}

void *map_get_in(const struct map *map, const void *scope, const char *key)
{
    uint32_t number = map->count ? find_slot(map, scope, key, hash_key(scope, key))->number : 0;
    return number ? (void *)map->pairs[number - 1].value : NULL;
}

void map_put_in(struct map *map, const void *scope, const char *key, const void *value)
{
    map_reserve(map, map->count + 1);
    uint32_t hash = hash_key(scope, key);
    struct map_slot *slot = find_slot(map, scope, key, hash);
    if (!slot->number)
        *slot = (struct map_slot){.hash = hash, .number = (uint32_t)++map->count};
    map->pairs[slot->number - 1] = (struct map_pair){.scope = scope, .key = key, .value = value};
}

void *map_get(const struct map *map, const char *key)
{
    return map_get_in(map, NULL, key);
}

void map_put(struct map *map, const char *key, const void *value)
{
    map_put_in(map, NULL, key, value);
}

void map_prefetch(const struct map *map, const char *key)
{
    if (map->capacity)
        __builtin_prefetch(&map->slots[hash_key(NULL, key) & (map->capacity - 1)]);
}

void map_remove(struct map *map, const char *key)
{
    struct map_slot *slot = map->count ? find_slot(map, NULL, key, hash_key(NULL, key)) : NULL;
    if (!slot || !slot->number)
        return;
    /* The last pair takes the place of the one that goes. */
    struct map_pair last = map->pairs[map->count - 1];
    find_slot(map, last.scope, last.key, hash_key(last.scope, last.key))->number = slot->number;
    map->pairs[slot->number - 1] = last;
    /* Later keys of the same run move back, so that no probe ends early at the hole. */
    size_t mask = map->capacity - 1, hole = (size_t)(slot - map->slots);
    for (size_t i = (hole + 1) & mask; map->slots[i].number; i = (i + 1) & mask) {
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
    free(map->pairs);
    *map = (struct map){0};
}
