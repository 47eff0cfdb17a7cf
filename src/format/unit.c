#include "format/unit.h"

#include <ctype.h>

#include "base/checked.h"
#include "codec/sniff.h"

static const char *const SUFFIXES[] = {".pth.tar", ".safetensors", ".pt",  ".pth", ".ckpt",
                                       ".chkpt",   ".th",          ".bin", ".tar", ".pkl"};
/* Other programs use these too. */
static const char *const DOUBTFUL[] = {"*.bin", "*.tar", "*.th", "*.ckpt", NULL};
static const char *const INDEXES[] = {"*.index.json", "*.index.*.json", NULL};
static const char *const SETTINGS[] = {"config.json",        "generation_config.json", "adapter_config.json",
                                       "trainer_state.json", "metadata.json",          NULL};
static const char *const SIDE_NAMES[] = {
    "*rng_state*",        "rng*",     "random_states*", "*scheduler*",  "training_args*",
    "extra_state*",       "*scaler*", "sampler*",       "*dataloader*", "dl_state*",
    "custom_checkpoint*", "meta.*",   "common.*",       "*.pkl",        NULL,
};
static const char *const OPTIMIZER_NAMES[] = {"*optim",          "*optim[!i]*", "*optimi[sz]er*", "opt", "opt[._-]*",
                                              "*[._-]opt[._-]*", NULL};
/* Meta's OPT, by its size: opt-125m, opt-6.7b. */
static const char *const OPT_MODELS[] = {"*opt[._-][0-9]*[0-9][mb]", "*opt[._-][0-9]*[0-9][mb][._-]*", NULL};

/* Where one folder has several, the first is the model: the order is that of the usual loaders. */
static const char *const USUAL_MODELS[] = {
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*",
    "*.index.json",
    "*.index.*.json",
    "shard-*",
    "adapter_model.*",
    "diffusion_pytorch_model.*",
    "model.pt",
    "model.pth",
    "model.bin",
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0",
    "model_world_size_*",
    "model",
    "modeling",
};

enum part_role role_of_name(const char *name)
{
    bool names_model = strcasestr(name, "model"), is_side = text_matches_any(name, SIDE_NAMES);
    if (text_matches_any(name, OPTIMIZER_NAMES) && (strcasestr(name, "optim") || !text_matches_any(name, OPT_MODELS)))
        return names_model ? PART_MAIN : PART_OPTIMIZER;
    return is_side && !names_model ? PART_SIDE : PART_MAIN;
}

int priority_of_name(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(USUAL_MODELS); i++)
        if (text_matches_any(name, (const char *[]){USUAL_MODELS[i], NULL}))
            return (int)i + 1;
    return UNUSUAL;
}

static size_t suffix_length(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(SUFFIXES); i++)
        if (text_has_suffix(name, SUFFIXES[i]) && strlen(name) > strlen(SUFFIXES[i]))
            return strlen(SUFFIXES[i]);
    return 0;
}

/* How the names of numbered files go: the text before the number, and the text after it, if any. */
static const struct numbering {
    const char *before, *after;
    enum unit_kind kind;
} NUMBERINGS[] = {
    {"shard-", "-model-", UNIT_DCP_SHARDS},
    {"-", "-of-", UNIT_FILES},
    {"rank_", "", UNIT_RANKS},
    {"rank-", "", UNIT_RANKS},
    {"rank", "", UNIT_RANKS},
    {"consolidated.", ".", UNIT_RANKS},
};

static const char *find_number(const char *name, const struct numbering *numbering, size_t *digits)
{
    for (const char *at = name; (at = strcasestr(at, numbering->before)); at++) {
        const char *number = at + strlen(numbering->before);
        bool inside_word = isalpha((unsigned char)*at) && at > name && isalpha((unsigned char)at[-1]);
        bool of_lora = at - name >= 5 && strncasecmp(at - 5, "lora", 4) == 0; /* the rank of a matrix */
        bool of_epoch = at - name >= 5 && strncasecmp(at - 5, "epoch", 5) == 0 && *at == '-';
        *digits = strspn(number, "0123456789");
        if (*digits && *digits <= 6 && !inside_word && !of_lora && !of_epoch &&
            text_after(number + *digits, numbering->after))
            return number;
    }
    return NULL;
}

static struct unit describe(struct fileset *files, const char *folder, const char *name, bool numbered, int *number)
{
    struct arena *arena = &files->arena;
    struct unit unit = {UNIT_FILES, role_of_name(name), folder, .priority = priority_of_name(name)};
    size_t stem = strlen(name) - suffix_length(name), digits;
    *number = 0;
    if (text_matches_any(name, INDEXES) || text_matches_any(name, SETTINGS)) {
        unit.kind = text_matches_any(name, INDEXES) ? UNIT_INDEX : UNIT_JSON;
        unit.role = unit.kind == UNIT_JSON ? PART_SIDE : unit.role;
        stem = strcspn(name, ".");
        numbered = false;
    }
    for (size_t i = 0; numbered && !unit.pattern && i < COUNT_OF(NUMBERINGS); i++) {
        const char *at = find_number(name, &NUMBERINGS[i], &digits);
        if (!at)
            continue;
        const char *total = NUMBERINGS[i].kind == UNIT_FILES
                                ? at + digits + strlen("-of-")
                                : text_after(strcasestr(name, "world_size_"), "world_size_");
        size_t before = (size_t)(at - name) - (NUMBERINGS[i].before[0] == 'r' ? strlen(NUMBERINGS[i].before) : 0);
        while (before && strchr("._-", name[before - 1]))
            before--;
        unit.kind = NUMBERINGS[i].kind;
        unit.digits = *at == '0' ? (int)digits : 0;
        unit.expected = total ? min_i64(max_i64(strtoll(total, NULL, 10), 0), MAX_RANKS) : 0;
        /* All the files of DCP's safetensors writer are one unit, whatever their second number. */
        unit.pattern = arena_format(arena, "%.*s/%s", (int)(at - name), name,
                                    unit.kind == UNIT_DCP_SHARDS ? "-model-*.safetensors" : at + digits);
        const char *rest = unit.kind == UNIT_RANKS && (size_t)(at + digits - name) < stem ? at + digits : name + stem;
        unit.label = arena_format(arena, "%.*s%.*s", (int)before, name, (int)(name + stem - rest), rest);
        *number = (int)strtol(at, NULL, 10);
    }
    unit.label = fileset_join(files, folder,
                              !unit.label   ? arena_strndup(arena, name, stem)
                              : *unit.label ? unit.label
                                            : "ranks");
    return unit;
}

#define FIVE_DIGITS "-[0-9][0-9][0-9][0-9][0-9]"

/* `model-00100.safetensors` could as well be a step of a run, so such a name counts only beside a first of its kind. */
static void describe_unindexed(struct fileset *files, const struct listing *listing, const char *name,
                               struct unit *unit, int *number)
{
    static const char *const certain[] = {"pytorch_*" FIVE_DIGITS ".bin",
                                          "*-stage" FIVE_DIGITS "-shard" FIVE_DIGITS ".*", NULL};
    static const char *const likely[] = {"model" FIVE_DIGITS ".safetensors", "model.*" FIVE_DIGITS ".safetensors",
                                         "optimizer*" FIVE_DIGITS ".safetensors", NULL};
    bool is_certain = text_matches_any(name, certain);
    if (unit->pattern || !(is_certain || text_matches_any(name, likely)))
        return;
    const char *dash = strrchr(name, '-'), *stage = strstr(name, "-stage-");
    const char *stem = arena_strndup(&files->arena, name, (size_t)((stage ? stage : dash) - name));
    const char *suffix = name + strlen(name) - suffix_length(name);
    if (!is_certain && !listing_find(listing, arena_format(&files->arena, "%s-00001%s", stem, suffix)))
        return;
    unit->kind = UNIT_UNINDEXED;
    unit->pattern = arena_format(&files->arena, "%s-/%s", stem, suffix);
    unit->label = fileset_join(files, listing->folder, stem);
    unit->priority = priority_of_name("pytorch_model-00001.bin");
    *number = (int)strtol(dash + 1, NULL, 10);
}

/* What a file manager or a careful user calls a second copy: beside its original, it is no part of the checkpoint. */
static bool is_spare_copy(struct fileset *files, const struct listing *listing, const char *name)
{
    static const char *const marks[] = {" ([0-9])",    " ([0-9][0-9])", "([0-9])",   " - copy",  " copy",
                                        " copy [0-9]", " (copy)",       "[._-]copy", "[._-]old", "[._-]orig",
                                        "[._-]bak",    "[._-]backup",   NULL};
    enum { LONGEST_MARK = 8 };
    size_t stem = strlen(name) - suffix_length(name);
    if (text_after(name, "Copy of "))
        return listing_find(listing, name + strlen("Copy of "));
    for (size_t at = stem > LONGEST_MARK ? stem - LONGEST_MARK : 1; at < stem; at++) {
        if (strchr(" (._-", name[at]) && text_matches_any(arena_strndup(&files->arena, name + at, stem - at), marks) &&
            listing_find(listing, arena_format(&files->arena, "%.*s%s", (int)at, name, name + stem)))
            return true;
    }
    return false;
}

const char *unit_file_name(struct fileset *files, const struct unit *unit, int number)
{
    const char *slash = strchr(unit->pattern, '/');
    return arena_format(&files->arena, "%.*s%0*d%s", (int)(slash - unit->pattern), unit->pattern, unit->digits, number,
                        slash + 1);
}

static bool is_dcp_file(const char *name)
{
    int64_t rank;
    return strcasecmp(name, ".metadata") == 0 || text_scan(name, "__#.metadata", &rank) ||
           text_has_suffix(name, ".distcp");
}

static void add_folder_unit(enum unit_kind kind, const char *folder, units *found)
{
    const char *name = text_last(folder, '/');
    vec_push(found,
             (struct unit){kind, role_of_name(name), folder, folder, .priority = *folder ? priority_of_name(name) : 0});
}

static bool is_foreign(struct fileset *files, const char *folder, const char *name, const struct unit *unit)
{
    if (unit->kind != UNIT_FILES || unit->priority != UNUSUAL || unit->role != PART_MAIN ||
        !text_matches_any(name, DOUBTFUL))
        return false;
    struct file *file = file_new(fileset_join(files, files->root, folder), name);
    struct error err = {0};
    bool foreign = sniff_content(window_whole(file)) == CONTENT_OTHER;
    if (foreign && (text_has_suffix(name, ".ckpt") ||
                    text_has_suffix(name, ".pth.tar"))) /* ours after all, if an accident explains it */
        sniff_explain(window_whole(file), &err);
    file_free(file);
    return foreign && !err.code;
}

void units_find(struct fileset *files, const char *folder, units *found)
{
    const struct listing *listing = fileset_list(files, folder);
    struct map families = {0};
    bool has_dcp = false;
    if (deepspeed_is_tag(files, folder)) {
        add_folder_unit(UNIT_DEEPSPEED, listing->folder, found);
        return;
    }
    vec_each (name, &listing->files) {
        if (is_dcp_file(*name)) {
            if (!has_dcp)
                add_folder_unit(UNIT_DCP, listing->folder, found);
            has_dcp = true;
            continue;
        }
        if (!suffix_length(*name) && !text_matches_any(*name, INDEXES) && !text_matches_any(*name, SETTINGS))
            continue;
        int number;
        struct unit unit = describe(files, listing->folder, *name, true, &number);
        describe_unindexed(files, listing, *name, &unit, &number);
        if (is_foreign(files, folder, *name, &unit) ||
            ((unit.pattern || unit.role == PART_OPTIMIZER) && is_spare_copy(files, listing, *name)))
            continue;
        char *family = arena_strdup(&files->arena, unit.pattern);
        for (char *at = family; at && *at; at++)
            *at = (char)tolower((unsigned char)*at);
        const size_t *known = family ? map_get(&families, family) : NULL;
        size_t place = known ? *known : found->count;
        if (!known)
            vec_push(found, unit);
        if (!known && family)
            map_put(&families, family, arena_copy(&files->arena, &place, sizeof place));
        vec_push(&found->at[place].files, (struct unit_file){*name, number});
    }
    map_free(&families);
}

void units_of_file(struct fileset *files, const char *name, units *found)
{
    int number;
    struct unit unit = describe(files, "", name, false, &number);
    unit.kind = unit.kind == UNIT_JSON ? UNIT_FILES : unit.kind;
    unit.role = unit.role == PART_SIDE ? PART_MAIN : unit.role;
    vec_push(&unit.files, (struct unit_file){name, 0});
    vec_push(found, unit);
}

void units_free(units *list)
{
    vec_each (unit, list)
        vec_free(&unit->files);
    vec_free(list);
}
