/* Takes the wrappers' prefixes out of names. */
#include "base/checked.h"
#include "model/architecture.h"
#include "naming/namer.h"

static const char *const WRAPPERS[] = {"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.",
                                       "_forward_module."};
/* Release 0.1 knew only the first of them. */
enum { FORMER_WRAPPER_COUNT = 3 };
static const char PARALLEL_WRAPPER[] = "module.";

static const char *without_wrappers(struct arena *arena, const char *name, size_t wrapper_count)
{
    char *kept = arena_strdup(arena, name), *next = kept;
    while (*name) {
        const char *rest = NULL;
        for (size_t i = 0; !rest && i < wrapper_count; i++)
            rest = text_after(name, WRAPPERS[i]);
        size_t length = rest ? 0 : strcspn(name, ".") + (name[strcspn(name, ".")] != '\0');
        next = mempcpy(next, name, length);
        name = rest ? rest : name + length;
    }
    *next = '\0';
    return kept;
}

static void shorten(struct arena *arena, const char **names, size_t count, size_t wrapper_count)
{
    const char **shorter = xcalloc(count, sizeof *shorter);
    for (size_t i = 0; i < count; i++)
        shorter[i] = without_wrappers(arena, names[i], wrapper_count);
    for (bool leads_all = count > 0; leads_all;) {
        for (size_t i = 0; i < count; i++)
            leads_all &= text_after(shorter[i], PARALLEL_WRAPPER) != NULL;
        for (size_t i = 0; leads_all && i < count; i++)
            shorter[i] += strlen(PARALLEL_WRAPPER);
    }
    /* A name that is put back may collide in turn, with the short form of another. */
    struct map taken = {0};
    for (size_t i = 0; i < count; i++) {
        VEC(size_t) pending = {0};
        vec_push(&pending, i);
        while (pending.count) {
            size_t at = pending.at[--pending.count];
            const char **other = map_get(&taken, shorter[at]);
            if (!other || other == &shorter[at]) {
                map_put(&taken, shorter[at], &shorter[at]);
                continue;
            }
            const size_t both[] = {at, (size_t)(other - shorter)};
            for (size_t k = 0; k < COUNT_OF(both); k++) {
                if (!text_is(shorter[both[k]], names[both[k]])) {
                    shorter[both[k]] = names[both[k]];
                    vec_push(&pending, both[k]);
                }
            }
        }
        vec_free(&pending);
    }
    for (size_t i = 0; i < count; i++)
        names[i] = shorter[i];
    map_free(&taken);
    free(shorter);
}

void shorten_names(struct arena *arena, const char **names, size_t count)
{
    shorten(arena, names, count, COUNT_OF(WRAPPERS));
}

void shorten_names_as_before(struct arena *arena, const char **names, size_t count)
{
    shorten(arena, names, count, FORMER_WRAPPER_COUNT);
}

const char *shorten_like_weights(struct namer *namer, const char *name)
{
    struct arena *arena = &namer->saved->arena;
    name = without_wrappers(arena, text_is(name, ".") ? "" : name, COUNT_OF(WRAPPERS));
    if (!namer->weights.count)
        return name;
    const struct weight *first = namer->weights.at;
    const char *rest = without_wrappers(arena, first->saved_name, COUNT_OF(WRAPPERS));
    for (; name && !text_is(rest, first->fqn) && text_after(rest, PARALLEL_WRAPPER); rest += strlen(PARALLEL_WRAPPER))
        name = text_after(name, PARALLEL_WRAPPER);
    return name;
}

const char *folder_of_model(struct namer *namer)
{
    const struct piece *piece = namer->weights.at[0].item->tensor->pieces.at;
    const char *file = piece && piece_file(piece) ? piece_file(piece)->name : "", *slash = strrchr(file, '/');
    return slash ? arena_strndup(&namer->saved->arena, file, (size_t)(slash - file)) : "";
}

/* PEFT saves a weight without the name of its adapter. That is "default", or the name of the folder that it is in. */
static const char *as_peft_saves(struct namer *namer, const char *name)
{
    struct arena *arena = &namer->saved->arena;
    if (!namer->weights.count || map_get(&namer->weights_by_fqn, name) || !text_after(name, "base_model."))
        return name;
    const char *adapters[] = {"default", folder_of_model(namer)};
    for (size_t i = 0; i < COUNT_OF(adapters); i++) {
        const struct weight *weight = map_get(&namer->weights_by_fqn, adapter_saved_name(arena, name, adapters[i]));
        if (weight)
            return weight->fqn;
    }
    return name;
}

void adopt_names(struct namer *namer, struct owner **owners, const char **names, size_t count)
{
    struct arena *arena = &namer->saved->arena;
    bool all_saved = true, all_short = true;
    for (size_t i = 0; i < count; i++) {
        all_saved &= map_get(&namer->weights_by_saved_name, names[i]) != NULL;
        all_short &= map_get(&namer->weights_by_fqn, names[i]) != NULL;
    }
    const char **former = xcalloc(count + 1, sizeof *former);
    if (!all_saved && !all_short) {
        shorten_names_as_before(arena, memcpy(former, names, count * sizeof *names), count);
        shorten_names(arena, names, count);
    }
    for (size_t i = 0; i < count; i++) {
        const struct weight *weight = all_saved ? map_get(&namer->weights_by_saved_name, names[i]) : NULL;
        owners[i]->fqn = weight ? weight->fqn : as_peft_saves(namer, names[i]);
        owners[i]->former_fqn = text_is(former[i], owners[i]->fqn) ? NULL : former[i];
    }
    free(former);
}
