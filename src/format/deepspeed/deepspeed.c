#include "format/deepspeed/deepspeed.h"

#include "base/checked.h"
#include "format/claims.h"

struct item *ds_model(struct ds *ds, struct part *part)
{
    return saved_child(ds->saved, part->root, "model");
}

struct item *ds_states(struct ds *ds, struct part *part)
{
    return saved_child(ds->saved, saved_child(ds->saved, part->root, "optimizer"), "state");
}

int ds_store(struct ds *ds, struct tensor *stored, struct tensor *derived, const struct destination *destination,
             struct error *err)
{
    struct saved *saved = ds->saved;
    size_t before = stored->pieces.count, left = MAX_PIECES - min_u64(saved->piece_count, MAX_PIECES);
    int rc = tensor_resolve(stored, &saved->arena, derived, destination, before + left, err);
    saved->piece_count += stored->pieces.count - before;
    return rc;
}

/* DeepSpeed's default order of axes: pipeline, data, tensor. */
int ds_global_rank(const struct ds *ds, const struct ds_slice *slice, int rank)
{
    int64_t global =
        (slice->number / ds->tp_degree * slice->ranks + rank) * ds->tp_degree + slice->number % ds->tp_degree;
    return (int)min_i64(global, MAX_RANKS - 1);
}

void ds_add_to_group(struct ds *ds, int64_t group, const char *name)
{
    if (map_get(&ds->grouped, name))
        return;
    map_put(&ds->grouped, name, ds);
    struct value params = value_get(value_at(ds->groups, (size_t)group), "params");
    if (params.ref)
        value_append(ds->saved->values, params, (struct value[]){value_new_string(ds->saved->values, name)}, 1);
}

struct survey {
    int64_t slices, ranks, layer_ranks;
    bool has_plain_model;
    bool has_parallel_files; /* Some rank has files of one kind in two slices. */
};

static void survey_names(struct ds *ds, struct survey *survey)
{
    struct map seen = {0};
    vec_each (name, &ds->listing->files) {
        struct ds_name parsed = ds_parse_name(*name);
        if (parsed.kind == DS_OTHER)
            continue;
        ds_note_file(ds, *name, parsed);
        survey->slices = max_i64(survey->slices, parsed.slice + 1);
        survey->ranks = max_i64(survey->ranks, parsed.kind == DS_EXPERT_OPTIMIZER ? 0 : parsed.rank + 1);
        survey->layer_ranks = max_i64(survey->layer_ranks, parsed.kind == DS_LAYER ? parsed.slice + 1 : 0);
        if (parsed.kind == DS_MODEL || parsed.kind == DS_RANK_MODEL || parsed.kind == DS_OPTIMIZER) {
            const char *key = arena_format(&ds->saved->arena, "%d %d %d", parsed.kind, parsed.bf16, parsed.rank);
            survey->has_parallel_files |= map_get(&seen, key) != NULL;
            map_put(&seen, key, key);
        }
        survey->has_plain_model |= parsed.kind == DS_MODEL;
        ds->stage3 |= parsed.kind == DS_RANK_MODEL;
        ds->has_layers |= parsed.kind == DS_LAYER;
        ds->has_experts |= parsed.kind == DS_EXPERT;
        if (parsed.kind == DS_OPTIMIZER)
            ds->optimizer_prefix = parsed.bf16 ? "bf16_" : "";
    }
    map_free(&seen);
    ds->universal = ds_is_universal(ds->saved->files, ds->listing);
    ds->stage3 &= !(ds->universal && survey->has_plain_model); /* one made for any stage has both */
    vec_each (name, &ds->listing->folders)
        ds->offloaded |= text_is(*name, "offloaded_tensors");
}

void ds_read_config(struct ds *ds, struct value config)
{
    ds->experts_last |= value_is_true(value_get(config, "use_data_before_expert_parallelism"));
    ds->round_robin |= value_is_true(value_get(value_get(config, "zero_optimization"), "round_robin_gradients"));
    ds->saved->order_unreliable |= ds->round_robin;
}

/* Ulysses passes its sequence-parallel ranks off as model-parallel ones: in tp_degree, or in older releases in the
 * names of the files. They are ranks of one ZeRO group, and only mp_world_size says so. */
static void merge_slices(struct ds *ds, struct survey *survey)
{
    survey->slices = 1;
    vec_each (name, &ds->listing->files) {
        struct ds_name parsed = ds_parse_name(*name);
        parsed.slice = 0;
        ds_note_file(ds, *name, parsed);
    }
}

/* The sizes come from the first model file that can be read, so that a lost last rank is noticed. */
static void read_topology(struct ds *ds, struct survey *survey)
{
    int64_t tp = survey->layer_ranks, recorded_ranks = 0;
    vec_each (name, &ds->listing->files) {
        struct torchsave save;
        struct error ignored;
        if (ds_parse_name(*name).kind != (ds->stage3 ? DS_RANK_MODEL : DS_MODEL))
            continue;
        struct packed bytes = {window_whole(fileset_add(ds->saved->files, ds->listing->folder, *name))};
        bool opened = torchsave_open(&save, bytes, true, &ignored) == 0;
        struct value sizes = value_get(save.root, "checkpoint_parallel_dimensions");
        int64_t stages = value_int_or(value_get(sizes, "pp_degree"), 1), slices;
        tp = value_int_or(value_get(sizes, "tp_degree"), tp);
        if (!value_is_set(sizes) && !tp)
            survey->slices = max_i64(survey->slices, value_int_or(value_get(save.root, "mp_world_size"), 1));
        if (checked_mul(stages, tp, &slices))
            survey->slices = max_i64(survey->slices, slices);
        if (value_int_or(value_get(save.root, "mp_world_size"), 0) == 1 && stages == 1 && !ds->has_layers &&
            !survey->has_parallel_files)
            merge_slices(ds, survey);
        recorded_ranks = value_int_or(value_get(save.root, "dp_world_size"), 0);
        ds_read_config(ds, value_get(save.root, "ds_config"));
        ds->auto_ep = value_length(value_get(save.root, "ds_autoep_layers")) > 0;
        torchsave_close(&save);
        if (opened)
            break;
    }
    ds->slice_count = (int)min_i64(max_i64(survey->slices, 1), MOST_SLICES);
    ds->tp_degree = tp >= 1 && tp <= ds->slice_count ? (int)tp : ds->slice_count;
    if (recorded_ranks > 0 && recorded_ranks < survey->ranks)
        problems_add(ds->saved->problems, PROBLEM_NOTE,
                     "files of ranks past %d are left over from an earlier save, and are not read",
                     (int)recorded_ranks - 1);
    survey->ranks =
        max_i64(min_i64(recorded_ranks > 0 ? recorded_ranks : survey->ranks, MAX_RANKS / 16 / ds->slice_count), 1);
}

static void make_slices(struct ds *ds, const struct unit *unit, int64_t ranks)
{
    struct saved *saved = ds->saved;
    ds->main = saved_add_part(saved, unit->label, PART_MAIN);
    ds->main->ordered = ds->slice_count == 1;
    ds_model(ds, ds->main);
    ds->model_rest = saved_add_part(saved, unit->label, PART_SIDE);
    ds->optimizer_rest = saved_add_part(saved, fileset_join(saved->files, unit->label, "optimizer"), PART_SIDE);
    ds->by_rank = saved_add_part(saved, unit->label, PART_SIDE);
    ds->slices = xcalloc((size_t)ds->slice_count, sizeof *ds->slices);
    for (int number = 0; number < ds->slice_count; number++) {
        struct part *part = ds->tp_degree == 1 ? ds->main
                            : number >= ds->tp_degree
                                ? ds->slices[number % ds->tp_degree].part
                                : saved_add_part(saved, arena_format(&saved->arena, "mp_rank_%02d", number), PART_SIDE);
        ds->slices[number] = (struct ds_slice){part, number, .ranks = ranks};
    }
    saved->world_size = ds->universal ? 0 : ranks * ds->slice_count;
    saved->order_unreliable |= ds->slice_count > 1 || ds->has_experts;
}

/* Where only masters are stored, they stand in model/, under the names of their ties too. */
static void weights_from_masters(struct ds *ds)
{
    struct saved *saved = ds->saved;
    struct item *model = ds_model(ds, ds->main);
    item_each (owner, ds_states(ds, ds->main)) {
        const struct item *master = saved_find(saved, owner, "fp32");
        if (master && owner->first && !text_after(owner->name, "tied_modules.")) {
            struct item *weight = saved_child(saved, model, owner->name);
            weight->tensor = master->tensor;
            weight->lost = !master->tensor;
            weight->key = master->key;
        }
    }
    item_each (weight, model) {
        const char *stored = json_get_text(ds->ties, weight->name);
        const struct item *original = stored ? saved_find(saved, model, stored) : NULL;
        if (original && original != weight) {
            weight->tensor = original->tensor;
            weight->lost = original->lost;
        }
    }
    item_each (weight, model) {
        const struct tensor *tensor = weight->tensor;
        if (ds->stage3 && tensor && tensor->pieces.count == 1 && tensor->pieces.at[0].flat_count < 0 &&
            tensor->shape.ndim == 1 && tensor->shape.dim[0] == 0 && !map_get(&ds->buffer_names, weight->name)) {
            problems_add(saved->problems, PROBLEM_NOTE,
                         "%s: stage 3 saved only a placeholder, and no file at hand says what it is tied to",
                         weight->name);
            weight->tensor = NULL;
            weight->lost = ds->main->incomplete || saved->lost_optimizer;
        }
    }
}

/* Stage 3 sorts a group's parameters by dtype, and no file keeps the order that they had. Its placeholders have the
 * dtypes. */
static bool is_sorted_by_dtype(struct ds *ds, const struct ds_slice *slice)
{
    enum dtype dtype = DT_NONE;
    int64_t group = -1;
    vec_each (buffer, &slice->buffers) {
        vec_each (parameter, &buffer->parameters) {
            const struct item *weight = saved_find(ds->saved, ds_model(ds, slice->part), parameter->name);
            if (!weight || !weight->tensor)
                continue;
            if (dtype && buffer->group == group && weight->tensor->dtype != dtype)
                return true;
            dtype = weight->tensor->dtype;
            group = buffer->group;
        }
    }
    return false;
}

/* Layers and experts are not listed anywhere, but the optimizer knows their parameters. */
static void find_lost_weights(struct ds *ds)
{
    item_each (owner, ds_states(ds, ds->main)) {
        if (text_after(owner->name, "tied_modules.") || saved_find(ds->saved, ds_model(ds, ds->main), owner->name))
            continue;
        const char *expert = text_after(strstr(owner->name, "deepspeed_experts."), "deepspeed_experts.");
        saved_child(ds->saved, ds_model(ds, ds->main), owner->name)->lost = true;
        problems_add(ds->saved->problems, PROBLEM_DAMAGE,
                     expert ? "%s: its weight is in no file; layer_*_expert_%ld_*model_states.pt may be lost"
                            : "%s: its weight is in no file; layer_%02ld-*model_states.pt may be lost",
                     owner->name, strtol(expert ? expert : owner->name, NULL, 10));
    }
}

/* NVMe offload copies its swap files as they are, with no record of what is where. */
static void show_offloaded(struct ds *ds, const char *folder, struct item *item, int depth)
{
    struct saved *saved = ds->saved;
    const struct listing *listing = fileset_list(saved->files, folder);
    vec_each (name, &listing->files) {
        struct window window = window_whole(fileset_add(saved->files, folder, *name));
        struct array array;
        if (array_fill(&array, DT_UINT8, &(struct shape){1, {(int64_t)window.length}}, window))
            saved_new_child(saved, item, *name)->tensor = saved_tensor_of(saved, &array, 0);
    }
    vec_each (name, &listing->folders)
        if (depth < 3)
            show_offloaded(ds, fileset_join(saved->files, folder, *name), saved_new_child(saved, item, *name),
                           depth + 1);
    if (depth == 0)
        problems_add(
            saved->problems, PROBLEM_NOTE,
            "%s: NVMe offload does not record which parameters its files hold, so their bytes are under extra/",
            folder);
}

static int read_all(struct ds *ds, struct error *err)
{
    struct saved *saved = ds->saved;
    if (ds_read_models(ds, err) < 0 || (ds->optimizer_prefix && !ds->universal && ds_read_optimizers(ds, err) < 0))
        return -1;
    for (int rank = 0; rank < ds->tp_degree; rank++)
        claims_settle(saved, ds->slices[rank].part, 1);
    saved->order_unreliable |= ds->stage3 && is_sorted_by_dtype(ds, ds->slices);
    if (ds_cut_buffers(ds, err) < 0)
        return -1;
    if (ds->tp_degree > 1 && ds_join_ranks(ds, err) < 0)
        return -1;
    if (ds->universal && ds_read_universal(ds, err) < 0)
        return -1;
    ds_note_cuts(ds);
    struct part *parts[] = {ds->main, ds->model_rest, ds->optimizer_rest, ds->by_rank};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        claims_settle(saved, parts[i], 1);
    if (!ds->optimizer_prefix && !ds->universal && ds->slices[0].buffers.count &&
        !ds->slices[0].buffers.at[0].flats.count) {
        error_set(err, EIO,
                  "*_optim_states.pt: all are missing, though the model file describes a ZeRO optimizer; restore them "
                  "from a copy");
        saved_note_loss(saved, err);
        ds->main->incomplete |= ds->stage3;
        saved->lost_optimizer = true;
    }
    if (ds->stage3 || ds->universal)
        weights_from_masters(ds);
    else if (ds->optimizer_prefix && (ds->has_experts || json_array_size(ds->expert_counts) || ds->has_layers ||
                                      ds->slice_count > ds->tp_degree))
        find_lost_weights(ds);
    if (value_length(ds->groups))
        saved_child(saved, ds_states(ds, ds->main)->parent, "param_groups")->value = ds->groups;
    if (ds->offloaded)
        show_offloaded(ds, fileset_join(saved->files, ds->listing->folder, "offloaded_tensors"),
                       saved_child(saved, ds->by_rank->root, "offloaded_tensors"), 0);
    return 0;
}

/* A tag in a sub-folder is not the whole checkpoint if a model has been read from the top. */
static void declare_containers(struct ds *ds)
{
    struct saved *saved = ds->saved;
    if (ds->main != saved->parts.at[0])
        return;
    saved->model_part = ds->main;
    saved->model = ds_model(ds, ds->main);
    saved->optimizer = saved_find(saved, ds->main->root, "optimizer");
    saved->shares_step = saved->counts_in_ints = saved->assets_in_parent = true;
}

static void free_buffers(ds_buffers *buffers)
{
    vec_each (buffer, buffers) {
        vec_free(&buffer->flats);
        vec_free(&buffer->fragments);
        vec_free(&buffer->parameters);
    }
    vec_free(buffers);
}

int read_deepspeed(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct ds ds = {saved,
                    fileset_list(saved->files, unit->folder),
                    .ties = json_object(),
                    .groups = value_new_list(saved->values, NULL, 0),
                    .tp_info = json_object(),
                    .expert_counts = json_array()};
    struct survey survey = {0};
    survey_names(&ds, &survey);
    read_topology(&ds, &survey);
    make_slices(&ds, unit, survey.ranks);
    saved->format = ds.universal ? "deepspeed-universal" : "deepspeed";
    int rc = read_all(&ds, err);
    declare_containers(&ds);
    for (int number = 0; number < ds.slice_count; number++) {
        free_buffers(&ds.slices[number].buffers);
        free_buffers(&ds.slices[number].frozen);
    }
    free(ds.slices);
    map_free(&ds.buffer_names);
    map_free(&ds.present);
    map_free(&ds.grouped);
    json_decref(ds.ties);
    json_decref(ds.tp_info);
    json_decref(ds.expert_counts);
    return rc;
}
