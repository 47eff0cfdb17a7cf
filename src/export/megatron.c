/* Plans a save folder for Megatron-LM: which weights the job has, their keys and chunks, and the files. */
#include "export/megatron.h"

#include <ctype.h>

#include "base/checked.h"
#include "export/dcp.h"
#include "model/masters.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

/* A rank reads the whole of each chunk that it needs a part of. */
enum { LARGEST_CHUNK = 64 << 20 };

static const char METADATA[] = "{\"sharded_backend\": \"torch_dist\", \"sharded_backend_version\": 1, "
                               "\"common_backend\": \"torch\", \"common_backend_version\": 1}";
static const char *const MOMENTS[] = {"exp_avg", "exp_avg_sq"};
static const char *const VOCABULARIES[] = {"*word_embeddings.weight", "*output_layer.weight", NULL};
static const char *const BUFFERS[] = {"*.expert_bias", NULL};

/* A norm is a module by itself, or a part of the linear layer after it. The first row is the MLP's. */
static const struct {
    const char *alone, *fused;
} NORMS[] = {
    {"pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"},
    {"self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_"},
    {"self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_"},
};

struct spelling {
    size_t row;
    const char *layer, *rest; /* what comes before and after the norm's name; NULL for any other key */
};

static struct spelling spelling_of(struct arena *arena, const char *key)
{
    for (size_t i = 0; i < COUNT_OF(NORMS); i++) {
        const char *name = strstr(key, NORMS[i].alone) ? NORMS[i].alone : NORMS[i].fused, *at = strstr(key, name);
        if (at)
            return (struct spelling){i, arena_strndup(arena, key, (size_t)(at - key)), at + strlen(name)};
    }
    return (struct spelling){0};
}

static const char *spelt(struct arena *arena, struct spelling spelling, bool is_fused)
{
    return arena_format(arena, "%s%s%s", spelling.layer,
                        is_fused ? NORMS[spelling.row].fused : NORMS[spelling.row].alone, spelling.rest);
}

/* The template's name for one of the source's weights. */
static const char *name_in_template(struct megatron_writer *writer, const char *name)
{
    struct arena *arena = &writer->export->arena;
    struct spelling spelling = spelling_of(arena, name);
    return !spelling.layer || model_param(writer->template, name)
               ? name
               : spelt(arena, spelling, !text_is(name, spelt(arena, spelling, true)));
}

/* The legacy format has the live names of Megatron's own layers. In torch_dist, those store their two norms as parts of
 * linear layers, unless their attention is latent. */
static const char *stored_key(struct arena *arena, const struct model *model, const char *name)
{
    static const char input[] = "input_layernorm.";
    struct spelling spelling = spelling_of(arena, name);
    const char *at = strstr(name, input),
               *layer = at ? arena_strndup(arena, name, (size_t)(at - name)) : spelling.layer;
    if (!layer || spelling.row || !model_param(model, arena_format(arena, "%s%sweight", layer, input)) ||
        !model_param(model, arena_format(arena, "%sself_attention.linear_qkv.weight", layer)))
        return name;
    return at ? arena_format(arena, "%sself_attention.linear_qkv.layer_norm_%s", layer, at + strlen(input))
              : spelt(arena, spelling, true);
}

/* Megatron's own layers and Transformer Engine's disagree about the norms before experts and in latent attention. */
static const char *key_in_job(struct megatron_writer *writer, const char *key)
{
    struct arena *arena = &writer->export->arena;
    struct spelling spelling = spelling_of(arena, key);
    const char *layers = value_string(value_get(writer->given, "transformer_impl"));
    const char *own = value_string(value_get(megatron_args(writer->source), "transformer_impl"));
    if (!spelling.layer || writer->template || (writer->pattern && (!layers || text_is(layers, own))))
        return key;
    bool is_local = text_is(layers, "local");
    bool is_latent =
        model_param(writer->source, arena_format(arena, "%sself_attention.linear_kv_up_proj.weight", spelling.layer));
    bool routes = model_param(writer->source, arena_format(arena, "%smlp.router.weight", spelling.layer));
    if (!layers && (is_latent || routes))
        report_note(writer->report, "has the norms' names of Transformer Engine; for Megatron's own layers, add "
                                    "--megatron-args '--transformer-impl local'");
    return spelt(arena, spelling, spelling.row ? is_latent && !is_local : is_local ? !is_latent : !routes);
}

/* Megatron's loader fills up a short vocabulary with zeros, and cuts a long one. */
static bool fits_shape(const struct megatron_writer *writer, const struct megatron_weight *weight)
{
    struct shape own = weight->source->weight->tensor->shape;
    const struct shape *wanted = &weight->pattern->weight->tensor->shape;
    if (text_matches_any(weight->key, VOCABULARIES) && own.ndim == 2 && wanted->ndim == 2 &&
        value_int_or(value_get(megatron_args(writer->source), "vocab_size"), own.dim[0]) <= wanted->dim[0])
        own.dim[0] = wanted->dim[0];
    return shape_equal(&own, wanted);
}

static void compare_with_template(struct megatron_writer *writer)
{
    struct map keys = {0};
    vec_each (weight, &writer->weights) {
        struct shape_text own = shape_text(&weight->source->weight->tensor->shape);
        map_put(&keys, weight->pattern ? weight->pattern->fqn : "", weight);
        if (!weight->pattern || !weight->pattern->weight)
            report_difference(writer->report, (struct difference){"name", weight->source->fqn, own.text, "absent"});
        else if (!fits_shape(writer, weight))
            report_difference(writer->report, (struct difference){"shape", weight->pattern->weight->path, own.text,
                                                                  shape_text(weight->pattern->shape).text});
    }
    model_each_param (param, writer->template)
        if (param->weight && !map_get(&keys, param->fqn))
            report_difference(writer->report,
                              (struct difference){"name", param->fqn, "absent", shape_text(param->shape).text});
    map_free(&keys);
}

/* Megatron trains every parameter, unless the job's script freezes it. Only a checkpoint of that job shows that. */
static void decide_training(struct megatron_writer *writer, struct megatron_weight *weight)
{
    bool was_trained = param_is_optimized(weight->source);
    weight->is_trained = weight->pattern && writer->pattern->state_count ? param_is_optimized(weight->pattern)
                                                                         : !text_matches_any(weight->key, BUFFERS);
    if (weight->is_trained != was_trained && !writer->report->inexact.count)
        report_inexact(writer->report, "%s is %s in the source, and Megatron would %s it", weight->key,
                       was_trained ? "trained" : "frozen", was_trained ? "freeze" : "train");
}

static void find_weights(struct megatron_writer *writer)
{
    model_each_param (param, writer->source) {
        if (!param->weight && param->state_count)
            report_refusal(writer->report, "the source has states of %s, which is no weight's name; %s", param->fqn,
                           fqn_is_id(param->fqn) ? "name them with --names" : "`ckptfs check` may say why");
        /* Megatron keeps a tied output layer under the embedding's key alone. */
        if (!param->weight || (text_is(param->fqn, "output_layer.weight") && param->weight->tied_to != NONE))
            continue;
        const char *name = writer->template ? name_in_template(writer, param->fqn) : param->fqn;
        const struct model *namer = writer->template ? writer->template : writer->source;
        struct megatron_weight weight = {.key = key_in_job(writer, stored_key(&writer->export->arena, namer, name)),
                                         .source = param,
                                         .pattern = writer->pattern ? model_param(writer->pattern, name) : NULL};
        if (writer->has_optimizer)
            decide_training(writer, &weight);
        vec_push(&writer->weights, weight);
    }
    if (!writer->pattern && !model_param(writer->source, "embedding.word_embeddings.weight"))
        report_refusal(writer->report, "its weights do not have Megatron's names, and no mapping gives them those");
    if (writer->template)
        compare_with_template(writer);
}

/* The number of the layer that a key names, or NONE. */
static int64_t layer_in(const char *key)
{
    const char *rest = text_after(strstr(key, ".layers."), ".layers.");
    return rest && isdigit((unsigned char)*rest) ? min_i64(strtoll(rest, NULL, 10), MAX_RANKS) : NONE;
}

static bool stacks_layers(const char *key)
{
    return strstr(key, ".layers.") && layer_in(key) == NONE;
}

/* How many leading axes count layers and experts. */
static int stacked_axes(const char *key, const struct shape *shape)
{
    return (int)min_i64(stacks_layers(key) + (strstr(key, ".experts.experts.") != NULL), shape->ndim);
}

/* A stage or an expert's rank then reads only its own layers and experts. Each layer gets a file. */
static void cut_by_layer(struct export *export, struct out_key *key)
{
    const struct shape *shape = &key->shape;
    int stacked = stacked_axes(key->key, shape);
    struct box whole = box_whole(shape), stack = box_of(NULL, shape->dim, stacked);
    int64_t count = volume(shape->dim, stacked);
    int64_t elements = volume(shape->dim + stacked, shape->ndim - stacked);
    int64_t parts =
        stacked < shape->ndim ? 1 + elements / (LARGEST_CHUNK / (int64_t)dtype_size(key->entry->tensor->dtype)) : 1;
    if (!shape_count(shape))
        dcp_add_box(export, key, &whole, 0);
    if (count > (int64_t)MAX_PIECES / parts)
        export_refuse(export, "%s would be past the limit of 32 Mi shards", key->key);
    for (int64_t i = 0; shape_count(shape) && !export->refusal && i < count * parts; i++) {
        struct box box = whole;
        box_locate(&stack, i / parts, box.start);
        for (int axis = 0; axis < stacked; axis++)
            box.size[axis] = 1;
        if (parts > 1)
            box_chunk(&box, stacked, parts, i % parts);
        dcp_add_box(export, key, &box, 1 + (stacked && stacks_layers(key->key) ? box.start[0] : layer_in(key->key)));
    }
}

struct folder {
    struct megatron_writer *writer;
    struct dcp_plan *plan;
    const char *name;
    struct value nothing; /* the object of a module without extra state */
};

static void add_tensor(struct folder *folder, const char *key, const struct entry *like, struct tensor *tensor,
                       enum dtype dtype)
{
    struct arena *arena = &folder->writer->export->arena;
    struct entry *entry = arena_copy(arena, like, sizeof *like);
    if (dtype != tensor->dtype &&
        !(dtype_is_float(tensor->dtype) && dtype_size(tensor->dtype) > 1 && cast_is_target(dtype)))
        report_refusal(folder->writer->report, "%s is %s, and Megatron needs it as %s", like->path,
                       dtype_name(tensor->dtype), dtype_name(dtype));
    else
        entry->tensor = tensor_cast(arena, tensor, dtype);
    vec_push(&folder->plan->keys, (struct out_key){.folder = folder->name, .key = key, .entry = entry});
    report_taken(folder->writer->report, like);
}

/* The loader wants an object for each module that may keep statistics for float8, in each layer and each expert. */
static void add_extra_states(struct folder *folder, const char *module, const struct shape *shape)
{
    struct arena *arena = &folder->writer->export->arena;
    int stacked = stacked_axes(module, shape);
    int64_t inner = stacked == 2 ? shape->dim[1] : 1, count = volume(shape->dim, stacked);
    for (long long i = 0; i < count && folder->plan->keys.count <= MAX_ITEMS; i++) {
        const char *shard = stacked == 2 ? arena_format(arena, "%lld.%lld_%lld.%lld", i / inner, i % inner,
                                                        (long long)shape->dim[0], (long long)inner)
                                         : arena_format(arena, "%lld_%lld", i, (long long)count);
        vec_push(&folder->plan->keys,
                 (struct out_key){.folder = folder->name,
                                  .key = arena_format(arena, "%s_extra_state/shard_%s", module, shard),
                                  .value = folder->nothing});
    }
}

static enum dtype dtype_in_job(const struct megatron_writer *writer, const struct megatron_weight *weight)
{
    enum dtype own = weight->source->weight->tensor->dtype;
    if (writer->template)
        return weight->pattern->weight->tensor->dtype;
    if (text_matches_any(weight->key, BUFFERS) || !dtype_is_float(own))
        return own;
    return option_is_on(writer->given, "bf16") ? DT_BFLOAT16 : option_is_on(writer->given, "fp16") ? DT_FLOAT16 : own;
}

static void add_states(struct folder *folder, const struct megatron_weight *weight, const struct entry *values)
{
    struct megatron_writer *writer = folder->writer;
    struct arena *arena = &writer->export->arena;
    const struct param *param = weight->source;
    if (writer->has_masters)
        add_tensor(
            folder,
            arena_format(arena, "optimizer.state.%s.%s", writer->is_distributed ? "param" : "fp32_param", weight->key),
            values, values->tensor, DT_FLOAT32);
    for (size_t i = 0; i < COUNT_OF(MOMENTS); i++) {
        const struct entry *state = param_state(param, MOMENTS[i]);
        if (state ? !shape_equal(&state->tensor->shape, &values->tensor->shape) : param_is_optimized(param))
            report_refusal(writer->report,
                           "%s has no %s of its own shape, as Megatron's Adam needs; `--as skip=optim` "
                           "leaves out the optimizer",
                           param->fqn, MOMENTS[i]);
        add_tensor(folder, arena_format(arena, "optimizer.state.%s.%s", MOMENTS[i], weight->key),
                   state ? state : values,
                   state ? state->tensor : tensor_constant(arena, DT_FLOAT32, &values->tensor->shape, &(float){0}),
                   DT_FLOAT32);
    }
    report_taken(writer->report, param_state(param, "step"));
}

/* The source's own weight is kept where the dtypes agree, since its next forward pass would have used that. */
static void add_weight(struct folder *folder, const struct megatron_weight *weight)
{
    struct megatron_writer *writer = folder->writer;
    struct arena *arena = &writer->export->arena;
    const struct entry *own = weight->source->weight, *master = param_master(writer->source, weight->source);
    enum dtype dtype = dtype_in_job(writer, weight);
    add_tensor(folder, weight->key, own, (master && own->tensor->dtype != dtype ? master : own)->tensor, dtype);
    report_taken(writer->report, master);
    if (weight->is_trained)
        add_states(folder, weight, master ? master : own);
    if (!text_has_suffix(weight->key, ".weight") || !strstr(weight->key, "decoder.") || strstr(weight->key, ".router."))
        return;
    const char *module = arena_strndup(arena, weight->key, strlen(weight->key) - strlen("weight"));
    add_extra_states(folder, module, &own->tensor->shape);
    if (text_has_suffix(module, ".linear_proj."))
        add_extra_states(
            folder, arena_format(arena, "%.*score_attention.", (int)(strlen(module) - strlen("linear_proj.")), module),
            &own->tensor->shape);
}

struct common {
    struct value args, rest;
};

static void build_common(const struct export *export, const struct export_file *file, struct vfile *out)
{
    const struct common *common = file->subject;
    struct torch_writer writer;
    struct buffer *pickle = &writer.pickle;
    torch_writer_begin(&writer);
    torch_writer_value(&writer, export->model, common->rest, UNPICKLER_WEIGHTS_ONLY);
    pickle_string(pickle, "args");
    pickle_global(pickle, "argparse", "Namespace");
    pickle_op(pickle, OP_EMPTY_TUPLE);
    pickle_op(pickle, OP_NEWOBJ);
    torch_writer_value(&writer, export->model, common->args, UNPICKLER_WEIGHTS_ONLY);
    pickle_op(pickle, OP_BUILD);
    pickle_op(pickle, OP_SETITEM);
    torch_writer_end(&writer, out);
}

/* The loader asks for the keys that this describes, whatever the job itself would save. */
static struct value content_metadata(const struct megatron_writer *writer)
{
    struct pickle *heap = writer->heap;
    struct value metadata = value_new_dict(heap, NULL, 0);
    bool is_numbered = false;
    vec_each (weight, &writer->weights)
        is_numbered |= text_after(weight->key, "decoder.") && layer_in(weight->key) != NONE;
    if (writer->is_distributed)
        dict_add(heap, metadata, "distrib_optim_sharding_type", value_new_string(heap, "fully_reshardable"));
    dict_add(heap, metadata, "singleton_local_shards", value_new_bool(heap, false));
    dict_add(heap, metadata, "chained_optim_avoid_prefix", value_new_bool(heap, true));
    if (is_numbered)
        dict_add(heap, metadata, "non_homogeneous_layers", value_new_bool(heap, true));
    return metadata;
}

/* Megatron starts a new run from a checkpoint that is called `release`. */
static void add_files(struct megatron_writer *writer)
{
    struct export *export = writer->export;
    struct arena *arena = &export->arena;
    struct pickle *heap = writer->heap;
    long long iteration = writer->has_optimizer ? max_i64((int64_t) export->conversion->fit.step, 0) : 0;
    struct folder folder = {.writer = writer,
                            .plan = dcp_begin(export),
                            .name = writer->has_optimizer ? arena_format(arena, "iter_%07lld", iteration) : "release",
                            .nothing = value_new_list(heap, (struct value[]){value_new_none(heap)}, 1)};
    vec_each (weight, &writer->weights)
        add_weight(&folder, weight);
    if (folder.plan->keys.count > MAX_ITEMS)
        report_refusal(writer->report, "it would be past the limit of 4 Mi keys");
    if (writer->report->refusal)
        return;
    dcp_finish(export, cut_by_layer);
    dict_add(heap, writer->common, "checkpoint_version", value_new_float(heap, 3));
    dict_add(heap, writer->common, "iteration", value_new_int(heap, iteration));
    dict_add(heap, writer->common, "content_metadata", content_metadata(writer));
    struct common common = {.args = writer->args, .rest = writer->common};
    export_add(export, arena_format(arena, "resume/%s/common.pt", folder.name), build_common,
               arena_copy(arena, &common, sizeof common));
    export_add_text(export, arena_format(arena, "resume/%s/metadata.json", folder.name), METADATA);
    export_add_text(export, "resume/latest_checkpointed_iteration.txt",
                    writer->has_optimizer ? arena_format(arena, "%lld", iteration) : "release");
}

/* Decides which of Megatron's optimizers the states are for, and asks for what else the job needs to load them. */
static void choose_layout(struct megatron_writer *writer)
{
    struct pickle *heap = writer->heap;
    struct value given = writer->given, yes = value_new_bool(heap, true), no = value_new_bool(heap, false);
    const char *format = value_string(value_get(given, "ckpt_format")),
               *optimizer = value_string(value_get(given, "optimizer"));
    bool has_fsdp = option_is_on(given, "use_megatron_fsdp") || option_is_on(given, "use_torch_fsdp2");
    writer->is_distributed =
        !writer->template || !value_length(given) || option_is_on(given, "use_distributed_optimizer");
    writer->has_masters = writer->is_distributed || option_is_on(given, "bf16") || option_is_on(given, "fp16");
    if (writer->template && has_fsdp)
        report_refusal(writer->report, "the template's job runs under FSDP, whose layout cannot be written; --to "
                                       "megatron writes for one with --use-distributed-optimizer");
    if (!writer->template && has_fsdp)
        report_note(writer->report,
                    "is for a job without FSDP, so leave out --use-megatron-fsdp and --use-torch-fsdp2");
    if (writer->template && writer->has_optimizer && writer->is_distributed && value_length(given) &&
        value_kind(value_get(given, "dist_ckpt_optim_fully_reshardable")) == VALUE_ABSENT)
        report_refusal(writer->report, "the template's Megatron is too old to load an optimizer's state as whole "
                                       "tensors; --to megatron writes for release 0.15 and later");
    if (writer->has_optimizer && optimizer && !text_is(optimizer, "adam"))
        report_refusal(writer->report, "the new job's optimizer is %s, and only Adam's state can be written",
                       optimizer);
    if (writer->has_optimizer && option_is_on(given, "use_precision_aware_optimizer"))
        report_inexact(writer->report, "the new job's precision-aware optimizer may take its masters as 16-bit "
                                       "remainders, and they are written as float32");
    if (writer->has_optimizer && writer->is_distributed)
        megatron_need(writer, "use_distributed_optimizer", yes);
    if (format && !text_is(format, "torch_dist"))
        megatron_need(writer, "ckpt_format", value_new_string(heap, "torch_dist"));
    enum dtype dtype = writer->weights.count ? dtype_in_job(writer, &writer->weights.at[0]) : DT_FLOAT32;
    if (dtype == DT_BFLOAT16 || dtype == DT_FLOAT16)
        megatron_need(writer, dtype == DT_BFLOAT16 ? "bf16" : "fp16", yes);
    megatron_record(writer, "no_save_rng", yes);
    megatron_record(writer, "no_save_optim", writer->has_optimizer ? no : yes);
    megatron_record(writer, "async_save", no);
}

/* Takes over a model that a mapping has made, or reports why it has made none. */
static const struct model *mapped_or(struct megatron_writer *writer, const struct model *mapped,
                                     const struct model *otherwise, const struct error *err)
{
    if (!mapped)
        report_refusal(writer->report, "%s", err->text);
    return mapped ? export_keep(writer->export, mapped) : otherwise;
}

static bool has_fsdp_names(const struct model *model)
{
    static const char *const names[] = {"*.linear_fc1.weight_w", "*.experts.linear_fc2.weight0", NULL};
    model_each_param (param, model)
        if (text_matches_any(param->fqn, names))
            return true;
    return false;
}

/* torch_dist always stacks the experts. A job whose layers may differ wants those numbered, even if they are alike. */
static void choose_stacks(struct megatron_writer *writer)
{
    static const char numbered[] = "mlp.experts.local_experts.{expert}", stacked[] = "mlp.experts.experts";
    struct value frequency = value_get(writer->given, "moe_layer_freq");
    const struct model *source = writer->source, *template = writer->template;
    struct error err;
    struct arch_options renaming = writer->export->options->arch;
    renaming.renames = true;
    if (!template && has_fsdp_names(source))
        source = mapped_or(writer, arch_show(source, "megatron", &renaming, NULL, &err), source, &err);
    if (!template && value_is_set(frequency) && value_int_or(frequency, 0) != 1)
        source =
            mapped_or(writer, arch_show(source, ARCH_LAYERS, &writer->export->options->arch, NULL, &err), source, &err);
    source = mapped_or(writer, arch_stack(source, numbered, stacked, &err), source, &err);
    if (template)
        template = mapped_or(writer, arch_stack(template, numbered, stacked, &err), template, &err);
    writer->pattern = writer->pattern == writer->source ? source : template;
    writer->source = writer->export->source = source;
    writer->template = template;
}

void plan_megatron(struct export *export)
{
    const struct model *source = export->source, *template = export->options->target ? NULL : export->options->like;
    struct megatron_writer writer = {.export = export,
                                     .report = &export->conversion->report,
                                     .heap = export->values,
                                     .source = source,
                                     .template = template,
                                     .pattern = template || !saved_by_megatron(source) ? template : source,
                                     .has_optimizer = model_has_optimizer(source),
                                     .common = value_new_dict(export->values, NULL, 0)};
    struct error stale;
    megatron_begin_args(&writer);
    choose_stacks(&writer);
    find_weights(&writer);
    if (!writer.report->differences.count) {
        megatron_describe_model(&writer);
        choose_layout(&writer);
        if (writer.has_optimizer)
            megatron_describe_run(&writer);
        else
            report_note(writer.report, "has only the weights, so Megatron starts a new run from them");
        if (masters_check_sample(writer.source, &stale) < 0)
            report_inexact(writer.report, "%s", stale.text);
        add_files(&writer);
    }
    export->conversion->flags = arena_format(&export->arena, "%s%s", buffer_text(&writer.flags),
                                             template                         ? ", added to the template's arguments"
                                             : writer.pattern                 ? ", added to the source's arguments"
                                             : export->options->megatron_args ? ", added to those of --megatron-args"
                                                                              : "");
    buffer_free(&writer.flags);
    vec_free(&writer.weights);
}
