#include "merge/merging.h"

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "convert/ties.h"
#include "model/edit.h"
#include "model/masters.h"
#include "model/remake.h"
#include "store/disk.h"
#include "tensor/cast.h"

static void free_heap(void *heap)
{
    pickle_free(heap);
}

static void free_problems(void *problems)
{
    problems_free(problems);
}

static void drop_pool(void *pool)
{
    pool_drop(pool);
}

void merging_begin(struct merging *merging, const struct merge_options *options)
{
    *merging = (struct merging){.options = options, .pool = pool_new(), .heap = pickle_new()};
    merging->arena = &merging->pool->arena;
    merging->problems = arena_new(merging->arena, struct problems);
    problems_init(merging->problems);
    arena_defer(merging->arena, free_heap, merging->heap);
    arena_defer(merging->arena, free_problems, merging->problems);
}

bool is_summable(const struct tensor *tensor)
{
    return cast_is_target(dtype_part(tensor->dtype));
}

static const struct model *edited(struct merging *merging, const struct model *model, const struct edit *edit)
{
    struct editor *editor = editor_begin(model, NULL);
    editor_apply(editor, edit, &(struct error){0});
    model = editor_end(editor, 0);
    model_keep(merging->arena, model);
    return model;
}

/* A mean of codes beside a mean of scales is not the mean of the weights. A cast knows which are which. */
static int decode(struct merging *merging, struct ingredient *ingredient, struct error *err)
{
    bool may_have_codes = false;
    model_each_param (param, ingredient->model) {
        enum dtype dtype = param->weight ? param->weight->tensor->dtype : DT_BOOL;
        may_have_codes |= dtype != DT_BOOL && dtype_size(dtype) <= (dtype_is_float(dtype) ? 1 : 4);
    }
    if (!may_have_codes)
        return 0;
    const strings all = {0}, optimizer = {.at = (const char *[]){"optim"}, .count = 1};
    const struct model *weights =
        edited(merging, ingredient->model, &(struct edit){.kind = EDIT_FILTER, .filter = {&all, &optimizer}});
    const struct model *decoded = edited(merging, weights, &(struct edit){.kind = EDIT_CAST, .dtype = DT_FLOAT32});
    if (decoded->quantized_count)
        return fail(err, EINVAL, "%s: has quantized weights, which cannot be added; merge the unquantized model",
                    ingredient->path);
    ingredient->decoded = decoded->scaled_count ? decoded : ingredient->model;
    return 0;
}

/* Some formats store the second name of a tie as a weight of its own, and only the first has the master. */
static struct tensor *values_of(const struct ingredient *ingredient, const struct param *param)
{
    const struct model *model = ingredient->model;
    const struct entry *master = param_master(model, param);
    if (!master && model->master_count && is_usual_alias(param->fqn) && !config_unties(model)) {
        const struct param *owner = tie_owner(model, param);
        master = owner ? param_master(model, owner) : NULL;
    }
    const struct param *decoded = model_param_at(ingredient->decoded, param->number);
    return master ? master->tensor : decoded && decoded->weight ? decoded->weight->tensor : NULL;
}

struct copying {
    struct problems *problems;
    const char *path;
};

static void copy_damage(void *context, const struct problem *problem)
{
    const struct copying *copying = context;
    if (problem->severity == PROBLEM_DAMAGE && !text_after(problem->path, "optim/"))
        problems_add_about(copying->problems, *problem, "in %s: %s", copying->path, problem->text);
}

int merging_take(struct merging *merging, const struct model *model, bool uses_all, struct ingredient *ingredient,
                 struct error *err)
{
    const struct provenance *from = model->from;
    struct error stale;
    *ingredient = (struct ingredient){.path = from->path, .model = model_hold(model), .decoded = model};
    model_keep(merging->arena, model);
    if (from->traits.lost_weights && !model->is_filtered)
        return fail(err, EIO, "%s: has lost weights: %s", from->path, problems_first(from->problems, merging->arena));
    if (from->traits.lost_states && !model->is_filtered && model->master_count && !merging->options->inexact)
        return fail(err, EIO, "%s: may have lost masters: %s; --inexact merges what there is", from->path,
                    problems_first(from->problems, merging->arena));
    if (!model->weight_count)
        return fail(err, EINVAL, "%s: has no weights under model/; if they are under extra/, try --model-key",
                    from->path);
    if (!merging->options->inexact && masters_check_sample(model, &stale) < 0)
        return fail(err, EINVAL, "%s: %s; --inexact takes the masters all the same", from->path, stale.text);
    if (uses_all && decode(merging, ingredient, err) < 0)
        return -1;
    model_each_param (param, model) {
        struct tensor *values = param->weight ? values_of(ingredient, param) : NULL;
        if (values)
            vec_push(&ingredient->weights, (struct named_tensor){.name = param->fqn, .tensor = values});
    }
    problems_each(from->problems, copy_damage, &(struct copying){.problems = merging->problems, .path = from->path});
    merging->saved_ns = max_i64(merging->saved_ns, max_i64(from->saved_ns, model->changed_ns));
    if (uses_all && from->traits.not_dense_weight)
        merging->not_dense_weight = from->traits.not_dense_weight;
    return 0;
}

const struct model *merging_map(struct merging *merging, const struct model *model, struct error *err)
{
    struct arch_options options = *merging->options->arch;
    options.only_weights = true;
    options.like = NULL;
    if (!arch_of(model, &options, merging->arena))
        return model;
    const struct model *mapped = arch_convert(model, ARCH_HF, &options, merging->problems, err);
    if (mapped)
        model_keep(merging->arena, mapped);
    else
        error_prefix(err, "%s", model->from->path);
    return mapped;
}

struct value merging_read_json(struct merging *merging, const char *path, struct error *err)
{
    char *folder = path_parent(path);
    struct file *file = file_new(folder, text_last(path, '/'));
    struct buffer text = {0};
    struct value value = {0};
    if (window_read_text(window_whole(file), &text, err) == 0)
        value = value_parse_json(merging->heap, buffer_text(&text), text.length, path, err);
    buffer_free(&text);
    file_free(file);
    free(folder);
    return value;
}

struct value merging_config(struct merging *merging, const struct model *model)
{
    const char *assets = merging->options->arch->assets;
    const struct entry *own = model_find(model->saved, "extra/config");
    struct value given = {0};
    if (assets)
        given = merging_read_json(merging, arena_format(merging->arena, "%s/config.json", assets), &(struct error){0});
    return value_is_dict(given) || !own ? given : own->value;
}

static int add_weights(struct merging *merging, struct remake *remake, const struct model *base, struct error *err)
{
    /* The second name of a tie must follow the first. */
    for (int is_alias = 0; is_alias < 2; is_alias++)
        vec_each (weight, &merging->weights)
            if ((weight->tied_to != NULL) == is_alias &&
                remake_add_tied_weight(remake, weight->fqn, weight->tensor, weight->tied_to, err) < 0)
                return -1;
    model_each_param (param, base) {
        struct recipe recipe = {.fqn = param->fqn, .sources = &param, .count = 1, .only_weight = true};
        if (!param->weight && value_kind(param_details(param)->extra_state) != VALUE_ABSENT &&
            remake_add(remake, &recipe, err) < 0)
            return -1;
    }
    return 0;
}

static const struct model *assemble(struct merging *merging, const struct model *base, const char *format,
                                    struct error *err)
{
    struct buffer config = {0};
    if (value_is_dict(merging->new_config)) {
        value_write_json(&config, merging->new_config);
        buffer_char(&config, '\n');
    }
    struct remake *remake = remake_begin(
        base, (struct remake_options){.no_optimizer = true, .config = config.length ? buffer_text(&config) : NULL});
    buffer_free(&config);
    arena_defer(remake_arena(remake), drop_pool, pool_hold(merging->pool));
    struct provenance *from = remake_provenance(remake);
    from->problems = merging->problems;
    from->saved_ns = merging->saved_ns;
    from->adapter_folder = merging->adapter_folder;
    from->traits.format = format;
    from->traits.lost_weights = from->traits.lost_states = false;
    from->traits.not_dense_weight = merging->not_dense_weight;
    from->traits.not_dense_state = NULL;
    if (add_weights(merging, remake, base, err) == 0)
        return remake_end(remake);
    remake_abandon(remake);
    return NULL;
}

const struct model *merging_end(struct merging *merging, int rc, const struct ingredient *last, const char *format,
                                struct error *err)
{
    const struct model *model = rc < 0 ? NULL : assemble(merging, last->decoded, format, err);
    vec_free(&merging->weights);
    pool_drop(merging->pool);
    return model;
}
