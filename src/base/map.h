/* A hash table from strings to pointers. All zeros is an empty map. Keys are borrowed and must outlive it.
 * Any number of threads may read a map that none is changing. */
#pragma once

#include <stddef.h>

struct map {
    struct map_slot *slots;
    struct map_pair *pairs;
    size_t count, capacity; /* of the pairs, and of the slots */
};

/* NULL if absent. */
void *map_get(const struct map *map, const char *key);
void map_put(struct map *map, const char *key, const void *value);
void map_remove(struct map *map, const char *key);

/* The same, for a table that holds the keys of many owners: a key is the pair (scope, string). */
void *map_get_in(const struct map *map, const void *scope, const char *key);
void map_put_in(struct map *map, const void *scope, const char *key, const void *value);

/* Makes room for so many keys in all, which spares a large map its growing. */
void map_reserve(struct map *map, size_t count);
/* Says that the key will soon be used. In a large map, waiting for its slot takes most of a lookup's time. */
void map_prefetch(const struct map *map, const char *key);
void map_free(struct map *map);
