/* Finds the model and the optimizers among the saved items. */
#include "base/checked.h"
#include "naming/namer.h"

static const char *const MODEL_KEYS[] = {"model",         "state_dict", "model_state_dict", "module",  "model_state",
                                         "model_weights", "net",        "network",          "weights", "params"};
static const char *const OPTIMIZER_KEYS[] = {"*optim*", "opt", "opt[._0-9]*", "*_opt", NULL};
static const char *const PREFIXED_KEYS[] = {"optimizer.*", "optim.state.*", "optim.param_groups*",
                                            "chained_[0-9]*.optimizer.*", NULL};

static const char *const COPY_KEYS[] = {"ema",  "ema[._-]*", "*[._-]ema", "*[._-]ema[._-]*", "*average*", "*avg*",
                                        "swa*", "*[._-]swa", "*best*",    "*teacher*",       "*target*",  NULL};

/* Lightning's WeightAveraging puts the average where the model belongs, and the trained weights beside it. */
static const char AVERAGE_KEY[] = "state_dict", TRAINED_KEY[] = "current_model_state";

bool is_copy_of_model(const struct item *item)
{
    return item && (text_matches_any(item->name, COPY_KEYS) || is_copy_of_model(item->parent));
}

bool is_optimizer_key(const char *key)
{
    return text_matches_any(key, PREFIXED_KEYS);
}

const char *after_state_prefix(const char *key)
{
    const char *at = is_optimizer_key(key) ? strstr(key, "optim") : NULL;
    return text_after(at ? strchr(at, '.') : NULL, ".state.");
}

static bool is_called_optimizer(const struct item *item, const struct part *part)
{
    return item->parent ? text_matches_any(item->name, OPTIMIZER_KEYS) || is_called_optimizer(item->parent, part)
                        : part->role == PART_OPTIMIZER;
}

static bool is_optimizer(const struct saved *saved, const struct item *item, const struct part *part,
                         enum key_style *style)
{
    const struct item *states = saved_find(saved, item, "state"), *groups = saved_find(saved, item, "param_groups");
    bool is_table = states && !states->tensor, called = is_called_optimizer(item, part);
    item_each (owner, states)
        is_table &= !owner->tensor;
    *style = KEYS_NESTED;
    if (groups ? is_table || (!states && (called || groups->first)) : is_table && called && states->first)
        return true;
    item_each (child, item) {
        *style = text_after(child->name, "param_groups.") || (called && text_after(child->name, "state."))
                     ? KEYS_FLAT
                     : KEYS_PREFIXED;
        if (*style == KEYS_FLAT || (!item->parent && after_state_prefix(child->name)))
            return true;
    }
    return false;
}

/* A key may be given with dots or slashes, and with or without the label of its file. */
static bool has_key(const struct item *item, const struct part *part, const char *key)
{
    struct buffer path = {0};
    buffer_puts(&path, part->label);
    buffer_fill(&path, '.', *part->label && item->parent);
    size_t label = path.length;
    item_dotted(item, NULL, &path);
    char *wanted = xstrdup(key);
    for (char *text = buffer_text(&path), *at; (at = strchr(text, '/')) || (at = strchr(wanted, '/'));)
        *at = '.';
    bool found =
        text_is(path.data, wanted) || text_is(path.data + label, wanted) || (!item->parent && text_is(key, "."));
    free(wanted);
    buffer_free(&path);
    return found;
}

struct candidate {
    struct item *item;
    struct part *part;
    int64_t score; /* the lowest wins */
};

struct search {
    struct namer *namer;
    struct part *part;
    struct candidate named, top;
    VEC(struct candidate) others;
    strings optimizer_keys;
};

static const char *key_of(struct search *search, const struct item *item, const struct part *part)
{
    struct buffer path = {0};
    item_dotted(item, NULL, &path);
    const char *key = path.length    ? arena_strdup(&search->namer->saved->arena, buffer_text(&path))
                      : *part->label ? part->label
                                     : ".";
    buffer_free(&path);
    return key;
}

static bool holds_weights(const struct item *item, bool nested)
{
    item_each (child, item)
        if (((child->tensor || child->lost || child->in_parts) && !is_optimizer_key(child->name)) ||
            (nested && holds_weights(child, true)))
            return true;
    return false;
}

static bool holds_fqns(const struct item *item)
{
    item_each (child, item)
        if ((child->tensor || child->in_parts) && !is_optimizer_key(child->name) &&
            (strchr(child->name, '.') || text_is(child->name, "weight")))
            return true;
    return false;
}

static int model_key_rank(const struct item *item)
{
    for (size_t i = 0; item->parent && i < COUNT_OF(MODEL_KEYS); i++)
        if (strcasecmp(item->name, MODEL_KEYS[i]) == 0)
            return (int)i;
    return -1;
}

static bool is_beside_optimizer(const struct search *search, const struct item *item)
{
    enum key_style style;
    item_each (sibling, item->parent)
        if (sibling != item && is_optimizer(search->namer->saved, sibling, search->part, &style))
            return true;
    return false;
}

static void consider_model(struct search *search, struct item *item, int depth)
{
    const char *wanted = search->namer->options->model_key;
    struct part *part = search->part;
    int rank = model_key_rank(item);
    bool direct = holds_weights(item, false), wraps_model = false;
    item_each (child, direct ? NULL : item)
        wraps_model |= model_key_rank(child) >= 0 && child->first;
    int doubt = rank < 0 ? 0 : is_beside_optimizer(search, item) ? 0 : is_copy_of_model(item) ? 2 : 1;
    struct candidate candidate = {item, part,
                                  (((int64_t)part->order * 3 + doubt) * 2 * MAX_NESTING + depth) * 16 + rank};
    if (wanted ? holds_weights(item, true) && has_key(item, part, wanted)
               : rank >= 0 && part->role != PART_SIDE && !wraps_model && holds_weights(item, true)) {
        if (!search->named.item || candidate.score < search->named.score)
            search->named = candidate;
    } else if (direct && !item->parent && part->role == PART_MAIN && !search->top.item) {
        search->top = candidate;
    }
    if (holds_fqns(item) && (wanted || (item->parent && part->role != PART_SIDE)))
        vec_push(&search->others, candidate);
}

/* `named` is the item whose key the user would give. */
static void add_optimizer(struct search *search, const struct item *named, struct optimizer optimizer)
{
    const char *wanted = search->namer->options->optim_key;
    vec_push(&search->optimizer_keys, key_of(search, named, search->part));
    if (wanted ? has_key(named, search->part, wanted) : search->part->role != PART_SIDE)
        vec_push(&search->namer->optimizers, optimizer);
}

/* Of all that lies inside an object, only a pickled optimizer is understood. A scheduler or a wrapper may hold it. */
static void visit_object(struct search *search, struct item *item)
{
    const struct saved *saved = search->namer->saved;
    const struct item *group = item_first(saved_find(saved, item, "param_groups"));
    const struct item *parameter = item_first(saved_find(saved, group, "params"));
    enum key_style style;
    if (text_is(item->name, "$state") && parameter && parameter->tensor &&
        is_optimizer(saved, item, search->part, &style) && style == KEYS_NESTED) {
        add_optimizer(search, item->parent, (struct optimizer){.item = item, .part = search->part, .is_object = true});
        return;
    }
    item_each (child, item)
        visit_object(search, child);
}

static void visit(struct search *search, struct item *item, int depth)
{
    struct namer *namer = search->namer;
    enum key_style style;
    if (*item->name == '$')
        visit_object(search, item);
    if (!item->first || *item->name == '$')
        return;
    if (is_optimizer(namer->saved, item, search->part, &style)) {
        add_optimizer(search, item, (struct optimizer){.item = item, .part = search->part, .style = style});
        if (style != KEYS_PREFIXED && item->parent)
            return;
    }
    consider_model(search, item, depth);
    item_each (child, item)
        if (!text_is(child->name, "state") || !saved_find(namer->saved, item, "param_groups"))
            visit(search, child, depth + 1);
}

static const char *list_keys(struct search *search, const strings *keys)
{
    enum { MOST_LISTED = 8 };
    const char *text = keys->count ? "" : "none";
    for (size_t i = 0; i < min_u64(keys->count, MOST_LISTED); i++)
        text = arena_format(&search->namer->saved->arena, "%s%s'%s'", text, i ? ", " : "", keys->at[i]);
    return text;
}

static int choose_model(struct search *search, struct error *err)
{
    struct namer *namer = search->namer;
    struct candidate chosen = search->named;
    strings keys = {0};
    vec_each (other, &search->others)
        vec_push(&keys, key_of(search, other->item, other->part));
    const char *choices = list_keys(search, &keys);
    vec_free(&keys);
    if (namer->options->model_key && !chosen.item)
        return fail(err, EINVAL, "--model-key %s: no such container holds tensors; there are: %s",
                    namer->options->model_key, choices);
    bool top_is_earlier = search->top.item && (!chosen.item || search->top.part->order < chosen.part->order);
    if (!namer->options->model_key && top_is_earlier && (holds_fqns(search->top.item) || !search->others.count))
        chosen = search->top;
    if (!chosen.item && search->others.count == 1)
        chosen = search->others.at[0];
    if (!chosen.item && search->others.count)
        problems_add(namer->saved->problems, PROBLEM_NOTE,
                     "several containers could be the model, so all are under extra/; pick one with --model-key: %s",
                     choices);
    namer->model = chosen.item;
    namer->model_part = chosen.part;
    return 0;
}

/* What a file's name says beside what the file holds, such as "100" or "best". */
static const char *tag_of(struct arena *arena, const char *label)
{
    static const char *const plain[] = {"model*",  "optim*",  "opt",       "pytorch", "fsdp", "state*", "dict",
                                        "weights", "adapter", "diffusion", "unet",    "0",    NULL};
    const char *tag = "";
    char *rest = arena_strdup(arena, label);
    for (const char *word; (word = strsep(&rest, "._-/"));)
        tag = *word && !text_matches_any(word, plain) ? arena_format(arena, "%s%s", tag, word) : tag;
    return tag;
}

static void note_odd_pair(struct namer *namer)
{
    struct arena *arena = &namer->saved->arena;
    const struct part *model = namer->model_part,
                      *other = namer->optimizers.count == 1 ? namer->optimizers.at[0].part : NULL;
    if (!model || !other || other == model)
        return;
    const char *model_tag = tag_of(arena, model->label), *other_tag = tag_of(arena, other->label);
    if (*model_tag && *other_tag && !text_is(model_tag, other_tag))
        problems_add(namer->saved->problems, PROBLEM_NOTE,
                     "%s and %s are shown as one checkpoint, though their names suggest different saves", model->label,
                     other->label);
}

const char *key_of_trained_weights(const struct namer *namer)
{
    return namer->twin && !namer->options->model_key && text_is(namer->twin->name, TRAINED_KEY) ? TRAINED_KEY : NULL;
}

static void find_twin(struct namer *namer)
{
    const char *key = namer->model ? namer->model->name : NULL;
    if (text_is(key, AVERAGE_KEY) || text_is(key, TRAINED_KEY))
        namer->twin =
            saved_find(namer->saved, namer->model->parent, text_is(key, AVERAGE_KEY) ? TRAINED_KEY : AVERAGE_KEY);
    if (namer->twin && !namer->twin->first)
        namer->twin = NULL;
    if (key_of_trained_weights(namer) && namer->optimizers.count)
        problems_add(namer->saved->problems, PROBLEM_NOTE,
                     "model/ holds an average of the weights; --model-key %s gives those that the optimizer trains",
                     TRAINED_KEY);
}

/* Beside a state dict, a pickled optimizer is most likely the same one again, as a pickled scheduler holds it. */
static void prefer_state_dicts(struct namer *namer)
{
    size_t kept = 0;
    vec_each (optimizer, &namer->optimizers)
        if (!optimizer->is_object)
            namer->optimizers.at[kept++] = *optimizer;
    if (kept)
        namer->optimizers.count = kept;
}

/* A reader may know its containers, and then only the user's choice overrules it. */
static bool take_declared(struct namer *namer)
{
    struct saved *saved = namer->saved;
    enum key_style style = KEYS_PREFIXED;
    if (!saved->model_part || namer->options->model_key || namer->options->optim_key)
        return false;
    namer->model = saved->model;
    namer->model_part = saved->model_part;
    if (saved->optimizer &&
        (saved->optimizer == saved->model || is_optimizer(saved, saved->optimizer, saved->model_part, &style)))
        vec_push(&namer->optimizers,
                 (struct optimizer){.item = saved->optimizer, .part = saved->model_part, .style = style});
    return true;
}

int find_containers(struct namer *namer, struct error *err)
{
    if (take_declared(namer))
        return 0;
    struct search search = {namer};
    vec_each (part, &namer->saved->parts) {
        search.part = *part;
        visit(&search, (*part)->root, 0);
    }
    prefer_state_dicts(namer);
    int rc = choose_model(&search, err);
    if (rc == 0 && namer->options->optim_key && !namer->optimizers.count)
        rc = fail(err, EINVAL, "--optim-key %s: no such container holds an optimizer's state; there are: %s",
                  namer->options->optim_key, list_keys(&search, &search.optimizer_keys));
    note_odd_pair(namer);
    find_twin(namer);
    vec_free(&search.others);
    vec_free(&search.optimizer_keys);
    return rc;
}
