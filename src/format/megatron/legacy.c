/* The legacy format: mp_rank_<tensor>[_<stage>][_<expert>]/model_optim_rng.pt has one rank's state dict. Its layers are
 * numbered from 0 in each chunk, and its experts from 0 on each rank. */
#include "format/megatron/legacy.h"

#include <inttypes.h>

#include "base/checked.h"
#include "format/claims.h"
#include "format/unfold.h"

enum { MOST_NAMED_LOSSES = 100, MOST_NUMBERED = 1 << 20 };

static const char LAYERS[] = "decoder.layers.", EMBEDDING[] = "embedding.word_embeddings.weight";

struct legacy {
    struct megatron megatron;
    struct part *part;
    int64_t tensor_ranks, stages, expert_ranks, expert_tensor_ranks;
    legacy_ranks ranks;
    size_t rounds; /* How many chunks a rank has. */
    struct map first_by_name;
    VEC(struct stored_shard) stored;
};

/* A tensor of a rank's model, which may be a buffer. */
struct stored_shard {
    struct rank_shard shard;
    struct item *item;
    int64_t chunk; /* Its place in the whole pipeline. */
};

static bool is_core_model(struct value root)
{
    struct value model = value_get(root, value_is_set(value_get(root, "model0")) ? "model0" : "model");
    for (size_t i = 0; i < value_length(model); i++)
        if (text_after(value_string(value_key(model, i)), LAYERS) ||
            text_is(value_string(value_key(model, i)), EMBEDDING))
            return true;
    return false;
}

/* Only the arguments tell a stage from an expert rank in the name of a folder. Returns false if the folder's file
 * cannot be read. It leaves tensor_ranks at 0 if the file is not of a Megatron-Core model. */
static bool peek_at_sizes(struct legacy *legacy, struct fileset *files, const char *folder)
{
    struct file *file = file_new(files->root, fileset_join(files, folder, LEGACY_MODEL_FILE));
    struct torchsave save;
    struct error ignored;
    bool opened = torchsave_open(&save, (struct packed){.window = window_whole(file)}, true, &ignored) == 0;
    if (opened && is_core_model(save.root)) {
        struct value args = value_get(save.root, "args");
        legacy->tensor_ranks = megatron_size(args, "tensor_model_parallel_size", 0);
        legacy->stages = megatron_size(args, "pipeline_model_parallel_size", 1);
        legacy->expert_ranks = megatron_size(args, "expert_model_parallel_size", 1);
        legacy->expert_tensor_ranks = megatron_size(args, "expert_tensor_parallel_size", legacy->tensor_ranks);
    }
    torchsave_close(&save);
    file_free(file);
    return opened;
}

static bool parse_folder(const struct legacy *legacy, const char *name, struct legacy_rank *rank)
{
    static const char *const patterns[] = {"mp_rank_#", "mp_rank_#_#", "mp_rank_#_#_#"};
    int64_t numbers[3] = {0};
    bool has_stage = legacy->stages > 1;
    if (!text_scan(name, patterns[has_stage + (legacy->expert_ranks > 1)], numbers))
        return false;
    *rank = (struct legacy_rank){.folder = name,
                                 .tensor_rank = numbers[0],
                                 .stage = has_stage ? numbers[1] : 0,
                                 .expert_rank = numbers[1 + has_stage]};
    return rank->tensor_rank < legacy->tensor_ranks && rank->stage < legacy->stages &&
           rank->expert_rank < legacy->expert_ranks;
}

/* Returns false unless the arguments explain every folder. */
static bool list_ranks(struct legacy *legacy, struct fileset *files)
{
    static const char *const like_ranks[] = {"mp_rank_*[0-9]", NULL};
    const struct listing *listing = fileset_list(files, "");
    vec_each (name, &listing->folders)
        if (text_matches_any(*name, like_ranks) && peek_at_sizes(legacy, files, *name))
            break;
    if (!legacy->tensor_ranks || legacy->tensor_ranks % legacy->expert_tensor_ranks != 0 ||
        legacy->tensor_ranks * legacy->stages * legacy->expert_ranks > MAX_RANKS)
        return false;
    vec_each (name, &listing->folders) {
        struct legacy_rank rank;
        if (!text_matches_any(*name, like_ranks) || name_is_temporary(*name))
            continue;
        if (!parse_folder(legacy, *name, &rank))
            return false;
        vec_push(&legacy->ranks, rank);
    }
    return legacy->ranks.count > 0;
}

/* Where experts are cut into fewer parts than the rest, not every combination of ranks has a folder. */
static void note_missing_folders(struct legacy *legacy)
{
    struct saved *saved = legacy->megatron.saved;
    int64_t total = legacy->tensor_ranks * legacy->stages * legacy->expert_ranks, named = 0;
    if (legacy->expert_ranks > 1 && legacy->expert_tensor_ranks != legacy->tensor_ranks)
        return;
    const struct legacy_rank *next = legacy->ranks.at, *end = next + legacy->ranks.count;
    for (int64_t i = 0; i < total && named < MOST_NAMED_LOSSES; i++) {
        int64_t expert = i % legacy->expert_ranks, stage = i / legacy->expert_ranks % legacy->stages,
                tensor = i / legacy->expert_ranks / legacy->stages;
        if (next < end && next->tensor_rank == tensor && next->stage == stage && next->expert_rank == expert) {
            next++;
            continue;
        }
        struct buffer name = {0};
        struct error err;
        buffer_printf(&name, "mp_rank_%02" PRId64, tensor);
        if (legacy->stages > 1)
            buffer_printf(&name, "_%03" PRId64, stage);
        if (legacy->expert_ranks > 1)
            buffer_printf(&name, "_%03" PRId64, expert);
        error_set_file(&err, EIO, fileset_join(saved->files, buffer_text(&name), LEGACY_MODEL_FILE),
                       "is missing; restore it from a copy");
        saved_note_loss(saved, &err);
        buffer_free(&name);
        legacy->part->incomplete = true;
        named++;
    }
}

static int use_file(void *items, size_t index, struct unfolder *unfolder, struct error *err)
{
    return unfold(unfolder, unfolder->save->root, ((struct item **)items)[index], err);
}

/* Reads one of the two files of every rank into a part that shows each rank's under rank<N>. */
static int read_files(struct legacy *legacy, const char *name, bool is_model, struct error *err)
{
    struct saved *saved = legacy->megatron.saved;
    struct part *part =
        saved_add_part(saved, arena_strndup(&saved->arena, name, filename_stem_length(name)), PART_SIDE);
    VEC(struct torch_file) files = {0};
    VEC(struct item *) items = {0};
    vec_each (rank, &legacy->ranks) {
        int number = (int)(rank - legacy->ranks.at);
        if (!is_model && !listing_find(fileset_list(saved->files, rank->folder), name))
            continue;
        struct item *item = saved_child(saved, part->root, arena_format(&saved->arena, "rank%d", number));
        *(is_model ? &rank->saved : &rank->distributed) = item;
        vec_push(&files, torch_file_of(fileset_add(saved->files, rank->folder, name), number));
        vec_push(&items, item);
    }
    int rc = unfold_each(saved, files.at, files.count, use_file, items.at, err);
    claims_settle(saved, part, 1);
    vec_each (file, &files) {
        if (is_model)
            legacy->ranks.at[file->rank].is_read = file->used;
        legacy->part->incomplete |= is_model && !file->used;
    }
    vec_free(&files);
    vec_free(&items);
    return rc;
}

/* Takes the number that follows `mark` in a name. Returns what follows the number, or NULL. */
static const char *number_after(const char *name, const char *mark, int64_t *number)
{
    const char *digits = text_after(strstr(name, mark), mark);
    char *rest;
    if (!digits || *digits < '0' || *digits > '9')
        return NULL;
    *number = strtoll(digits, &rest, 10);
    return *number < MOST_NUMBERED ? rest : NULL;
}

static int64_t count_layers(const struct item *dict)
{
    int64_t count = 0, layer;
    item_each (item, dict)
        if (text_after(item->name, LAYERS) && number_after(item->name, LAYERS, &layer))
            count = max_i64(count, layer + 1);
    return count;
}

static void list_chunks(struct legacy *legacy)
{
    struct saved *saved = legacy->megatron.saved;
    vec_each (rank, &legacy->ranks) {
        struct item *dict = rank->is_read ? saved_find(saved, rank->saved, "model") : NULL;
        if (dict)
            vec_push(&rank->chunks, (struct legacy_chunk){.dict = dict});
        while (rank->is_read && !dict) {
            struct item *next =
                saved_find(saved, rank->saved, arena_format(&saved->arena, "model%zu", rank->chunks.count));
            if (!next)
                break;
            vec_push(&rank->chunks, (struct legacy_chunk){.dict = next});
        }
        legacy->rounds = rank->chunks.count > legacy->rounds ? rank->chunks.count : legacy->rounds;
    }
}

/* Gives the first layer of each chunk of the pipeline, or -1. Each follows the one before it, which also holds for
 * uneven stages. A stage that is lost has had the usual number of layers if that adds up. */
static int64_t *find_first_layers(struct legacy *legacy, int64_t chunks)
{
    int64_t *layers = arena_alloc(&legacy->megatron.saved->arena, (size_t)chunks, sizeof *layers);
    int64_t usual = megatron_size(legacy->megatron.args, "num_layers", 0) / chunks, first = 0, unknown = 0;
    int64_t left = megatron_size(legacy->megatron.args, "num_layers", 0);
    bool is_even = true;
    for (int64_t i = 0; i < chunks; i++)
        layers[i] = -1;
    vec_each (rank, &legacy->ranks)
        vec_each (chunk, &rank->chunks)
            layers[(chunk - rank->chunks.at) * legacy->stages + rank->stage] = count_layers(chunk->dict);
    for (int64_t i = 0; i < chunks; i++) {
        is_even &= layers[i] < 0 || layers[i] == usual;
        unknown += layers[i] < 0;
        left -= max_i64(layers[i], 0);
    }
    bool is_sure = left >= 0 && (unknown == 1 || (is_even && left == unknown * usual));
    for (int64_t i = 0; i < chunks; i++) {
        int64_t count = layers[i] >= 0 ? layers[i] : is_sure ? left / unknown : -1;
        layers[i] = first;
        first = first < 0 || count < 0 ? -1 : first + count;
    }
    return layers;
}

/* Transformer Engine's grouped experts are linear_fc1.weight0 and so on. They get the names of sequential ones. */
static const char *with_global_expert(struct arena *arena, const char *name, int64_t first_expert)
{
    static const char *const grouped[] = {"linear_fc1.weight", "linear_fc1.bias", "linear_fc2.weight",
                                          "linear_fc2.bias"};
    const char *own = text_after(strstr(name, ".mlp.experts."), ".mlp.experts."), *rest;
    int64_t expert;
    if (!own)
        return name;
    if (text_after(own, "local_experts.") && (rest = number_after(own, "local_experts.", &expert)))
        return arena_format(arena, "%.*slocal_experts.%" PRId64 "%s", (int)(own - name), name, first_expert + expert,
                            rest);
    for (size_t i = 0; i < COUNT_OF(grouped); i++)
        if (text_after(own, grouped[i]) && text_is(number_after(own, grouped[i], &expert), ""))
            return arena_format(arena, "%.*slocal_experts.%" PRId64 ".%s", (int)(own - name), name,
                                first_expert + expert, grouped[i]);
    return name;
}

static bool is_tied(const struct legacy *legacy)
{
    struct value untied = megatron_arg(legacy->megatron.args, "untie_embeddings_and_output_weights");
    return legacy->stages > 1 && value_is_set(untied) && !value_is_true(untied);
}

static const char *global_name(struct legacy *legacy, const struct legacy_rank *rank, const char *name,
                               int64_t first_layer)
{
    struct arena *arena = &legacy->megatron.saved->arena;
    int64_t layer, experts = megatron_size(legacy->megatron.args, "num_experts", 0) / legacy->expert_ranks;
    const char *rest = text_after(name, LAYERS) ? number_after(name, LAYERS, &layer) : NULL;
    if (text_is(name, "output_layer.weight") && is_tied(legacy))
        return EMBEDDING;
    if (rest)
        name = arena_format(arena, "%s%" PRId64 "%s", LAYERS, first_layer + layer, rest);
    return with_global_expert(arena, name, rank->expert_rank * experts);
}

static void add_shards(struct legacy *legacy, const struct legacy_rank *rank, struct legacy_chunk *chunk,
                       int64_t number, int64_t first_layer)
{
    struct megatron *megatron = &legacy->megatron;
    bool shares = is_tied(legacy) || (legacy->stages > 1 && megatron_size(megatron->args, "mtp_num_layers", 0));
    item_each (item, chunk->dict) {
        item->is_unlisted = value_kind(item->value) == VALUE_NONE;
        /* A module's extra state is its rank's own. */
        if (!item->tensor || (strstr(item->name, "_extra_state") && legacy->ranks.count > 1))
            continue;
        const char *name = global_name(legacy, rank, item->name, first_layer);
        struct parameter *parameter = map_get(&megatron->by_name, name);
        struct rank_shard shard = {.parameter =
                                       parameter ? parameter : parameter_add(megatron, name, item->tensor->shape.ndim),
                                   .part = rank->tensor_rank,
                                   .is_shared_embedding = shares && text_is(name, EMBEDDING),
                                   .local = item->tensor};
        vec_push(&legacy->stored, (struct stored_shard){.shard = shard, .item = item, .chunk = number});
    }
}

static const struct shape *shape_of_weight(void *legacy, const char *name)
{
    const struct stored_shard *first = map_get(&((struct legacy *)legacy)->first_by_name, name);
    return first ? &first->shard.local->shape : NULL;
}

/* Returns into how many parts the ranks have cut a parameter, or 0 if that is not known. */
static int64_t count_parts(const struct legacy *legacy, const struct stored_shard *first)
{
    const struct parameter *parameter = first->shard.parameter;
    int64_t ranks = parameter->is_expert ? legacy->expert_tensor_ranks : legacy->tensor_ranks;
    bool is_numbered =
        strstr(parameter->name, ".local_experts.") && megatron_size(legacy->megatron.args, "num_experts", 0);
    if (parameter->has_layer_axis || parameter->has_expert_axis ||
        (parameter->is_expert && legacy->expert_ranks > 1 && !is_numbered))
        return 0;
    if (ranks == 1 || parameter->cut == CUT_NONE)
        return 1;
    if (parameter->cut != CUT_ROWS_OR_NONE)
        return parameter->cut == CUT_UNKNOWN ? 0 : ranks;
    struct value args = legacy->megatron.args;
    int64_t rows = strstr(parameter->name, ".linear_q_down")
                       ? megatron_size(args, "q_lora_rank", 0)
                       : megatron_size(args, "kv_lora_rank", 0) + megatron_size(args, "qk_pos_emb_head_dim", 0);
    int64_t own = first->shard.local->shape.ndim ? first->shard.local->shape.dim[0] : -1;
    return own == rows ? 1 : rows % ranks == 0 && own == rows / ranks ? ranks : 0;
}

static void make_whole(struct legacy *legacy, struct stored_shard *first)
{
    struct parameter *parameter = first->shard.parameter;
    struct shape shape = first->shard.local->shape;
    int64_t parts = first->shard.parts = count_parts(legacy, first);
    int axis = parameter_cut_axis(parameter);
    parameter->is_gated = parameter_is_gated(parameter, shape_of_weight, legacy);
    if (parts == 1 || (parts > 1 && axis < shape.ndim && checked_mul(shape.dim[axis], parts, &shape.dim[axis]) &&
                       shape_is_sane(&shape)))
        parameter->tensor = saved_new_tensor(legacy->megatron.saved, first->shard.local->dtype, &shape);
}

/* Only the embedding is on several stages. Any other name there is that of different parameters. */
static bool belongs_with(const struct stored_shard *stored, const struct stored_shard *first)
{
    return stored->shard.local->dtype == first->shard.local->dtype &&
           shape_equal(&stored->shard.local->shape, &first->shard.local->shape) &&
           (stored->chunk == first->chunk || text_after(first->shard.parameter->name, "embedding."));
}

static void join_weights(struct legacy *legacy)
{
    struct saved *saved = legacy->megatron.saved;
    vec_each (stored, &legacy->stored)
        if (!map_get(&legacy->first_by_name, stored->shard.parameter->name))
            map_put(&legacy->first_by_name, stored->shard.parameter->name, stored);
    vec_each (stored, &legacy->stored) {
        struct stored_shard *first = map_get(&legacy->first_by_name, stored->shard.parameter->name);
        if (first == stored)
            make_whole(legacy, first);
        else if (!belongs_with(stored, first))
            stored->shard.parameter->tensor = NULL;
        stored->shard.parts = max_i64(first->shard.parts, 1);
        stored->shard.part %= stored->shard.parts;
    }
    vec_each (stored, &legacy->stored) {
        const struct parameter *parameter = stored->shard.parameter;
        struct item *item = saved_child(saved, legacy->megatron.root, parameter->name);
        item->tensor = parameter->tensor;
        item->lost = !parameter->tensor;
        if (legacy->ranks.count == 1 && legacy->rounds == 1)
            item->former_name = stored->item->name;
        stored->item->is_unlisted = parameter->tensor;
        shard_add_local(saved, &stored->shard, stored->shard.local, parameter->tensor);
        if (!parameter->tensor)
            problems_add(saved->problems, PROBLEM_NOTE,
                         "%s: the files do not say how the ranks have cut it, so each rank's part is under extra/",
                         parameter->name);
    }
}

static void read_weights(struct legacy *legacy)
{
    list_chunks(legacy);
    int64_t chunks = (int64_t)legacy->rounds * legacy->stages;
    const int64_t *first_layers = chunks && chunks <= MAX_RANKS ? find_first_layers(legacy, chunks) : NULL;
    VEC(struct legacy_chunk *) owners = {0}; /* of each stored shard */
    for (size_t round = 0; first_layers && round < legacy->rounds; round++) {
        vec_each (rank, &legacy->ranks) {
            int64_t number = (int64_t)round * legacy->stages + rank->stage;
            if (round >= rank->chunks.count || first_layers[number] < 0) {
                rank->is_read = false;
                legacy->part->incomplete = true;
                continue;
            }
            add_shards(legacy, rank, &rank->chunks.at[round], number, first_layers[number]);
            while (owners.count < legacy->stored.count)
                vec_push(&owners, &rank->chunks.at[round]);
        }
    }
    join_weights(legacy);
    for (size_t i = 0; i < owners.count; i++)
        if (!name_is_buffer(legacy->stored.at[i].item->name) && shard_count(&legacy->stored.at[i].shard))
            vec_push(&owners.at[i]->shards, legacy->stored.at[i].shard);
    vec_free(&owners);
}

/* Makes an item open below another parent too, unless something is there already. */
static void repeat_unlisted(struct saved *saved, const struct item *item, struct item *parent)
{
    struct item *copy = saved_find(saved, parent, item->name);
    if (!copy) {
        copy = saved_child(saved, parent, item->name);
        copy->tensor = item->tensor;
        copy->saved_name = item->saved_name;
        copy->container = item->container;
        copy->is_unlisted = true;
    }
    if (copy->is_unlisted && !copy->value.ref)
        copy->value = item->value;
    item_each (child, copy->is_unlisted ? item : NULL)
        repeat_unlisted(saved, child, copy);
}

/* Release 0.1 showed what the ranks agreed on without a folder for the rank, so those paths still open. */
static void keep_former_paths(struct legacy *legacy)
{
    struct saved *saved = legacy->megatron.saved;
    vec_each (rank, &legacy->ranks) {
        item_each (item, rank->saved)
            if (!item->tensor) /* It would be taken for a weight. */
                repeat_unlisted(saved, item, legacy->megatron.root);
        item_each (item, rank->distributed)
            repeat_unlisted(saved, item, rank->distributed->parent);
    }
}

static int read_ranks(struct legacy *legacy, struct error *err)
{
    static const char *const shown_once[] = {"args", "iteration", "opt_param_scheduler", NULL};
    struct megatron *megatron = &legacy->megatron;
    note_missing_folders(legacy);
    if (read_files(legacy, LEGACY_MODEL_FILE, true, err) < 0 ||
        read_files(legacy, LEGACY_OPTIMIZER_FILE, false, err) < 0)
        return -1;
    const struct legacy_rank *first = NULL;
    vec_each (rank, &legacy->ranks) {
        if (rank->is_read && !first)
            megatron_show_common(megatron, (first = rank)->saved);
        item_each (item, rank->saved)
            item->is_unlisted = text_matches_any(item->name, shown_once);
        if (first && rank->is_read &&
            !value_equal(megatron_value(megatron->saved, rank->saved, "iteration"),
                         megatron_value(megatron->saved, first->saved, "iteration")))
            return fail_file(err, EINVAL, fileset_join(megatron->saved->files, rank->folder, LEGACY_MODEL_FILE),
                             "is from another iteration than that of %s; restore it from a copy", first->folder);
    }
    read_weights(legacy);
    if (legacy_read_optimizer(megatron, &legacy->ranks, err) < 0)
        return -1;
    groups_finish(megatron, legacy->part);
    keep_former_paths(legacy);
    return 0;
}

int legacy_read(struct saved *saved, const struct unit *unit, struct error *err)
{
    struct legacy legacy = {.megatron.saved = saved};
    int rc = 0;
    if (list_ranks(&legacy, saved->files)) {
        legacy.part = saved_add_part(saved, unit->label, PART_MAIN);
        legacy.megatron.root = legacy.part->root;
        saved->format = "Megatron torch";
        saved->world_size = (int64_t)legacy.ranks.count;
        rc = read_ranks(&legacy, err);
    }
    vec_each (rank, &legacy.ranks) {
        vec_each (chunk, &rank->chunks)
            vec_free(&chunk->shards);
        vec_free(&rank->chunks);
    }
    vec_free(&legacy.ranks);
    vec_free(&legacy.stored);
    map_free(&legacy.first_by_name);
    megatron_free(&legacy.megatron);
    return rc;
}
