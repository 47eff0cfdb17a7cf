/* Suggests what a mistyped word was meant to be. */
#pragma once

#include <stddef.h>

/* Set `word`, and zero the rest. `best` stays NULL while no candidate is close. */
struct nearest {
    const char *word, *best;
    size_t distance;
};

/* Keeps the candidate if it is the closest so far. It is borrowed. */
void nearest_consider(struct nearest *nearest, const char *candidate);
