#include "base/nearest.h"

#include <string.h>

#include "base/checked.h"
#include "base/memory.h"

/* Counts the insertions, deletions, changes and swaps of neighbours that turn one text into the other. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    size_t width = b_length + 1, *rows = xcalloc(3 * width, sizeof *rows), distance = 0;
    for (size_t i = 0; i <= a_length; i++) {
        size_t *row = rows + i % 3 * width, *above = rows + (i + 2) % 3 * width, *older = rows + (i + 1) % 3 * width;
        for (size_t j = 0; j <= b_length; j++) {
            distance = i + j;
            if (i && j)
                distance = min_u64(min_u64(above[j], row[j - 1]) + 1, above[j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                distance = min_u64(distance, older[j - 2] + 1);
            row[j] = distance;
        }
    }
    free(rows);
    return distance;
}

void nearest_consider(struct nearest *nearest, const char *candidate)
{
    size_t length = strlen(nearest->word), other = strlen(candidate);
    size_t bound = nearest->best ? nearest->distance : length / 3 + 2;
    if ((length > other ? length - other : other - length) >= bound)
        return;
    size_t distance = edit_distance(nearest->word, length, candidate, other);
    if (distance < bound) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}
