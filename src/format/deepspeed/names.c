/* The names of DeepSpeed's files. */
#include "base/checked.h"
#include "format/deepspeed/deepspeed.h"
#include "format/torch/loader.h"

static const struct {
    const char *pattern;
    enum ds_file_kind kind;
    const char *fields; /* what each number is: r rank, s slice, l layer, - nothing we need */
} NAMES[] = {
    {"mp_rank_#_model_states.pt", DS_MODEL, "s"},
    {"zero_pp_rank_#_mp_rank_#_model_states.pt", DS_RANK_MODEL, "rs"},
    {"zero_pp_rank_#_mp_rank_#_optim_states.pt", DS_OPTIMIZER, "rs"},
    {"zero_pp_rank_#_mp_rank_#optim_states.pt", DS_OPTIMIZER, "rs"},
    {"bf16_zero_pp_rank_#_mp_rank_#_optim_states.pt", DS_OPTIMIZER, "rs"},
    {"layer_#-model_states.pt", DS_LAYER, "l"},
    {"layer_#-model_#-model_states.pt", DS_LAYER, "ls"},
    {"layer_#_expert_#_mp_rank_#_model_states.pt", DS_EXPERT, "l-s"},
    {"expert_#_mp_rank_#_model_states.pt", DS_EXPERT, "-s"},
    {"expp_rank_#_mp_rank_#_optim_states.pt", DS_EXPERT_OPTIMIZER, "rs"},
};

struct ds_name ds_parse_name(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        int64_t numbers[3];
        if (!text_scan(name, NAMES[i].pattern, numbers))
            continue;
        struct ds_name parsed = {.kind = NAMES[i].kind, .bf16 = NAMES[i].pattern[0] == 'b'};
        for (size_t k = 0; NAMES[i].fields[k]; k++) {
            char field = NAMES[i].fields[k];
            if (numbers[k] >= (field == 's' ? MOST_SLICES : MAX_RANKS))
                return (struct ds_name){DS_OTHER};
            if (field != '-')
                *(field == 'r' ? &parsed.rank : field == 's' ? &parsed.slice : &parsed.layer) = (int)numbers[k];
        }
        return parsed;
    }
    return (struct ds_name){DS_OTHER};
}

bool deepspeed_is_tag(struct fileset *files, const char *folder)
{
    const struct listing *listing = fileset_list(files, folder);
    vec_each (name, &listing->files)
        if (text_has_suffix(*name, "_states.pt") && ds_parse_name(*name).kind != DS_OTHER)
            return true;
    return ds_is_universal(files, listing) &&
           listing_find(fileset_list(files, fileset_join(files, folder, "zero")), "optimizer_state.pt");
}

struct file *ds_file(struct ds *ds, enum ds_file_kind kind, int rank, int slice)
{
    struct arena *arena = &ds->saved->arena;
    const char *name = map_get(&ds->present, arena_format(arena, "%d %d %d", kind, rank, slice));
    if (!name && kind == DS_MODEL)
        name = arena_format(arena, "mp_rank_%02d_model_states.pt", slice);
    else if (!name)
        name = arena_format(arena, "%szero_pp_rank_%d_mp_rank_%02d_%s_states.pt",
                            kind == DS_OPTIMIZER && ds->optimizer_prefix ? ds->optimizer_prefix : "", rank, slice,
                            kind == DS_OPTIMIZER ? "optim" : "model");
    return fileset_add(ds->saved->files, ds->listing->folder, name);
}

void ds_note_file(struct ds *ds, const char *name, struct ds_name parsed)
{
    map_put(&ds->present, arena_format(&ds->saved->arena, "%d %d %d", parsed.kind, parsed.rank, parsed.slice), name);
}

int ds_check_identity(const struct unfolder *unfolder, struct error *err)
{
    const struct torchsave *save = unfolder->save;
    struct file *file = save->packed.window.file;
    char *first_name = xformat("%s.pt", save->folder ? save->folder : "");
    struct ds_name then = ds_parse_name(first_name), now = ds_parse_name(text_last(file->name, '/'));
    if (then.kind != DS_OTHER &&
        (then.kind != now.kind || then.rank != now.rank || then.slice != now.slice || then.layer != now.layer))
        file_condemn(file, "was saved as %s; files were swapped or renamed, so give each its own name back",
                     first_name);
    free(first_name);
    return file_check(file, err);
}

bool deepspeed_is_complete(struct fileset *files, const char *folder)
{
    const struct listing *listing = fileset_list(files, folder);
    int64_t optimizers = 0, ranks = 0, slices = 1;
    bool sharded = false, has_model = false;
    vec_each (name, &listing->files) {
        struct ds_name parsed = ds_parse_name(*name);
        struct file *file = parsed.kind == DS_OTHER ? NULL : fileset_add(files, folder, *name);
        if (file && !file_is_whole(file))
            return false;
        optimizers += parsed.kind == DS_OPTIMIZER;
        if (has_model || (parsed.kind != DS_MODEL && parsed.kind != DS_RANK_MODEL))
            continue;
        struct torchsave save;
        struct error ignored;
        has_model = torchsave_open(&save, (struct packed){window_whole(file)}, false, &ignored) == 0;
        ranks = value_int_or(value_get(save.root, "dp_world_size"), 0);
        slices = max_i64(value_int_or(value_get(save.root, "mp_world_size"), 1), 1);
        sharded = value_is_set(value_get(save.root, "param_shapes"));
        torchsave_close(&save);
    }
    return has_model && (!sharded || optimizers / slices >= ranks || ds_is_universal(files, listing));
}

bool ds_is_universal(struct fileset *files, const struct listing *listing)
{
    vec_each (name, &listing->folders)
        if (text_is(*name, "zero"))
            return fileset_list(files, fileset_join(files, listing->folder, *name))->folders.count > 0;
    return false;
}
