/* Finds the files beside a checkpoint that bear on its names. They may lie outside it, so they are no part of its
 * fileset. Their text goes into the options instead, by which the index is found. */
#include <sys/stat.h>
#include <xxhash.h>

#include "naming/naming.h"
#include "store/disk.h"

static const char NAMES_FILE[] = "ckptfs.names", CONFIG[] = "config.json";

/* Gives the path if it is a regular file, and so cannot keep its reader waiting; otherwise NULL. */
static const char *file_in(struct arena *arena, const char *folder, const char *name)
{
    struct stat status;
    const char *path = folder ? arena_format(arena, "%s/%s", text_is(folder, "/") ? "" : folder, name) : NULL;
    return path && stat(path, &status) == 0 && S_ISREG(status.st_mode) ? path : NULL;
}

static char *read_text(struct arena *arena, const char *path, struct error *err)
{
    struct buffer text = {0};
    char *kept = disk_read_text(path, &text, err) < 0 ? NULL : arena_strdup(arena, buffer_text(&text));
    buffer_free(&text);
    return kept;
}

static const char *parent_of(struct arena *arena, const char *folder)
{
    char *parent = path_parent(folder);
    const char *kept = arena_strdup(arena, parent);
    free(parent);
    return kept;
}

/* The checkpoint's own file comes before its run's. The folder of a checkpoint that is one file is its run. */
static const char *find_names_file(const struct location *location, struct arena *arena)
{
    const char *folder = location->root, *path = file_in(arena, folder, NAMES_FILE);
    for (int levels = location->only ? 0 : 1 + location->includes_parent; !path && levels > 0; levels--) {
        folder = parent_of(arena, folder);
        path = file_in(arena, folder, NAMES_FILE);
    }
    return path;
}

static int read_names(struct naming_options *options, const struct location *location, struct arena *arena,
                      struct error *err)
{
    strings names = {0};
    options->names_file = find_names_file(location, arena);
    char *text = options->names_file ? read_text(arena, options->names_file, err) : NULL;
    if (!text)
        return options->names_file ? -1 : 0;
    text_lines(text, &names);
    if (names.count)
        options->names =
            (strings){.at = arena_copy(arena, names.at, names.count * sizeof *names.at), .count = names.count};
    vec_free(&names);
    return 0;
}

/* PEFT saves no config.json with an adapter. */
static void read_base_config(struct naming_options *options, const struct location *location, struct arena *arena)
{
    struct error ignored;
    if (file_in(arena, location->root, CONFIG) || !file_in(arena, location->root, TRAINER_STATE) ||
        !file_in(arena, location->root, "optimizer.pt"))
        return;
    const char *path = file_in(arena, options->assets ? options->assets : parent_of(arena, location->root), CONFIG);
    options->base_config = path ? read_text(arena, path, &ignored) : NULL;
}

int naming_options_complete(struct naming_options *options, const struct location *location, struct arena *arena,
                            struct error *err)
{
    if (!options->names_file && read_names(options, location, arena, err) < 0)
        return -1;
    if (!options->names_file && !options->no_infer)
        read_base_config(options, location, arena);
    return 0;
}

uint64_t naming_inputs_digest(const struct naming_options *options)
{
    uint64_t digest = options->base_config ? XXH3_64bits(options->base_config, strlen(options->base_config)) : 0;
    vec_each (name, &options->names)
        digest = XXH3_64bits_withSeed(*name, strlen(*name), digest);
    return digest;
}
