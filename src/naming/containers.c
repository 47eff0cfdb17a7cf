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

static void visit(struct search *search, struct item *item, int depth)
{
    struct namer *namer = search->namer;
    const char *wanted = namer->options->optim_key;
    enum key_style style;
    if (!item->first || *item->name == '$') /* the inside of an opaque object */
        return;
    if (is_optimizer(namer->saved, item, search->part, &style)) {
        vec_push(&search->optimizer_keys, key_of(search, item, search->part));
        if (wanted ? has_key(item, search->part, wanted) : search->part->role != PART_SIDE)
            vec_push(&namer->optimizers, (struct optimizer){item, search->part, style});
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

/* A reader may know its containers, and then only the user's choice overrules it. */
static bool take_declared(struct namer *namer)
{
    struct saved *saved = namer->saved;
    enum key_style style;
    if (!saved->model_part || namer->options->model_key || namer->options->optim_key)
        return false;
    namer->model = saved->model;
    namer->model_part = saved->model_part;
    if (saved->optimizer && is_optimizer(saved, saved->optimizer, saved->model_part, &style))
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
    int rc = choose_model(&search, err);
    if (rc == 0 && namer->options->optim_key && !namer->optimizers.count)
        rc = fail(err, EINVAL, "--optim-key %s: no such container holds an optimizer's state; there are: %s",
                  namer->options->optim_key, list_keys(&search, &search.optimizer_keys));
    note_odd_pair(namer);
    vec_free(&search.others);
    vec_free(&search.optimizer_keys);
    return rc;
}
