#include "index/place.h"

#include <inttypes.h>
#include <xxhash.h>

enum { LONGEST_HINT = 48 };

static char *home_folder(const char *variable, const char *usual)
{
    const char *chosen = getenv(variable), *home = getenv("HOME");
    if (chosen && *chosen == '/')
        return xformat("%s/ckptfs", chosen);
    return home && *home == '/' ? xformat("%s/%s/ckptfs", home, usual) : NULL;
}

static char *describe_naming(const struct naming_options *options)
{
    struct buffer text = {0};
    if (options->names_file)
        buffer_printf(&text, " --names (%zu names, %016" PRIx64 ")", options->names.count,
                      naming_inputs_digest(options));
    if (options->model_key)
        buffer_printf(&text, " --model-key %s", options->model_key);
    if (options->optim_key)
        buffer_printf(&text, " --optim-key %s", options->optim_key);
    if (options->no_infer)
        buffer_puts(&text, " --no-infer");
    return buffer_text(&text);
}

/* Overlays are found by this name, so it must never change. The start of it is only there for people. */
static char *folder_name(const char *checkpoint)
{
    char *hint = xstrndup(text_last(checkpoint, '/'), LONGEST_HINT);
    for (char *at = hint; *at; at++)
        if (!strchr("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-", *at))
            *at = '_';
    char *name = xformat("%s-%016" PRIx64, hint, (uint64_t)XXH3_64bits(checkpoint, strlen(checkpoint)));
    free(hint);
    return name;
}

void place_find(struct place *place, const char *state, const char *checkpoint, const struct naming_options *options)
{
    char *cache = state ? xstrdup(state) : home_folder("XDG_CACHE_HOME", ".cache");
    char *data = state ? xstrdup(state) : home_folder("XDG_DATA_HOME", ".local/share"), *name = folder_name(checkpoint);
    *place = (struct place){.naming = describe_naming(options)};
    uint64_t base = options->base_config ? naming_inputs_digest(options) : 0;
    if (cache && (*place->naming || base))
        place->index = xformat("%s/%s/index-%016" PRIx64 ".sqlite", cache, name,
                               (uint64_t)XXH3_64bits_withSeed(place->naming, strlen(place->naming), base));
    else if (cache)
        place->index = xformat("%s/%s/index.sqlite", cache, name);
    if (data)
        place->overlay = xformat("%s/%s/overlay", data, name);
    free(cache);
    free(data);
    free(name);
}

void place_free(struct place *place)
{
    free(place->index);
    free(place->overlay);
    free(place->naming);
    *place = (struct place){0};
}
