/* Lists an uncompressed tar (ustar, pax or GNU) and says where each file's bytes lie. Reads only the headers. */
#pragma once

#include "base/arena.h"
#include "store/window.h"

struct tar_member {
    const char *name; /* without its folders, and cut to the 100 bytes that a header holds */
    struct window window;
};

struct tar {
    VEC(struct tar_member) members; /* the regular files */
    bool has_more;                  /* The listing stopped early, at more files than a checkpoint in a tar has. */
    struct arena arena;
};

/* Whether the window starts with a tar's header. */
bool tar_is(struct window window);
/* Whether it ends as a finished tar does. */
bool tar_is_complete(struct window window);
/* Fails if the tar is damaged or cut short. It needs closing even on failure. */
int tar_open(struct tar *tar, struct window window, struct error *err);
void tar_close(struct tar *tar);
/* Returns the last member of that name, which is the one that counts, or NULL. */
const struct tar_member *tar_find(const struct tar *tar, const char *name);
