/* Orders names as their family's modules are ordered. */
#include "model/architecture.h"

#include "base/checked.h"
#include "model/families.h"

/* A module lies in at most two lists, the layers and the experts. Each gives two numbers of its key: where the list
 * starts among the modules, and the place in the list. Then come the module and the parameter within it. */
enum { KEY_LENGTH = 6 };

struct sort_key {
    int64_t at[KEY_LENGTH];
    size_t name;
};

struct ordering {
    const struct family *family;
    const char *const *modules, *const *params;
    bool is_adapter, is_tied;
    struct arena arena;
    struct map given; /* The names, as the family's tables spell them. */
};

const char *adapter_saved_name(struct arena *arena, const char *name, const char *adapter_name)
{
    struct buffer kept = {0};
    char *rest = arena_strdup(arena, name);
    const char *last = "";
    for (const char *word; (word = strsep(&rest, ".")); last = word) {
        if (text_is(word, adapter_name) && text_is(last, "lora_magnitude_vector"))
            break;
        if (!text_is(word, "modules_to_save") && !text_is(word, adapter_name))
            buffer_printf(&kept, "%s%s", kept.length ? "." : "", word);
    }
    const char *saved = arena_strdup(arena, buffer_text(&kept));
    buffer_free(&kept);
    return saved;
}

static const char *table_name(struct ordering *ordering, const char *name)
{
    const char *inner = ordering->is_adapter ? text_after(name, "base_model.model.") : NULL;
    name = ordering->is_adapter ? adapter_saved_name(&ordering->arena, inner ? inner : name, "default") : name;
    for (const char *const *prefix = BASE_PREFIXES; *prefix; prefix++)
        if (text_after(name, *prefix))
            return text_after(name, *prefix);
    return name;
}

static const char *first_name_of_tie(const struct ordering *ordering, const char *name)
{
    for (const struct name_pair *tie = ordering->family->ties; ordering->is_tied && tie->from; tie++)
        if (text_is(name, tie->from) && !map_get(&ordering->given, tie->to))
            return tie->to;
    return name;
}

static const char *unmarked(const char *module)
{
    return module + (*module == '!');
}

static int64_t first_module_with(const char *const *modules, const char *prefix, size_t length)
{
    int64_t first = 0;
    while (strncmp(unmarked(modules[first]), prefix, length) != 0)
        first++;
    return first;
}

static bool match_module(const struct ordering *ordering, int64_t module, const char *name, struct sort_key *key)
{
    const char *pattern = unmarked(ordering->modules[module]);
    int64_t *next = memset(key->at, 0, sizeof key->at);
    for (const char *at = pattern; *at; at++) {
        size_t digits = strspn(name, "0123456789");
        if (*at == '#' ? digits == 0 || digits > 9 : *at != *name)
            return false;
        if (*at == '#') {
            *next++ = first_module_with(ordering->modules, pattern, (size_t)(at - pattern) + 1);
            *next++ = strtol(name, NULL, 10);
        }
        name += *at == '#' ? digits : 1;
    }
    *next++ = module;
    while (ordering->params[*next] && !text_is(ordering->params[*next], name))
        ++*next;
    return ordering->params[*next] != NULL;
}

static int compare_keys(const void *a, const void *b)
{
    const struct sort_key *x = a, *y = b;
    for (int i = 0; i < KEY_LENGTH; i++)
        if (x->at[i] != y->at[i])
            return compare_i64(x->at[i], y->at[i]);
    return 0;
}

static int order_names(struct ordering *ordering, const strings *names, struct param_place *places, struct error *err)
{
    struct sort_key *keys = arena_alloc(&ordering->arena, names->count + 1, sizeof *keys);
    for (size_t i = 0; i < names->count; i++) {
        const char *name = first_name_of_tie(ordering, table_name(ordering, names->at[i]));
        int64_t module = 0;
        while (ordering->modules[module] && !match_module(ordering, module, name, &keys[i]))
            module++;
        if (!ordering->modules[module])
            return fail(err, EINVAL, "config.json: a %s model has no parameter %s", ordering->family->model_type,
                        names->at[i]);
        keys[i].name = i;
        places[i].decays = *ordering->modules[module] != '!' && !text_is(text_last(name, '.'), "bias");
    }
    qsort(keys, names->count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < names->count; i++) {
        if (i > 0 && compare_keys(&keys[i - 1], &keys[i]) == 0)
            return fail(err, EINVAL, "config.json: %s and %s are one parameter of a %s model",
                        names->at[keys[i - 1].name], names->at[keys[i].name], ordering->family->model_type);
        places[keys[i].name].rank = i;
    }
    return 0;
}

static int check_family(const json_t *config, struct error *err)
{
    const char *type = json_get_text(config, "model_type");
    if (!type)
        return fail(err, EINVAL, "config.json: has no model_type, so the order of the parameters is not known");
    if (!family_of(config))
        return fail(err, EINVAL, "config.json: the order of the parameters of a '%s' model is not known", type);
    return 0;
}

static int check_adapter(const json_t *adapter, struct error *err)
{
    const char *kind = json_get_text(adapter, "peft_type");
    if (adapter && !text_is(kind, "LORA"))
        return fail(err, EINVAL, "adapter_config.json: the order of the parameters is known for LORA, but not for '%s'",
                    kind ? kind : "");
    return 0;
}

int architecture_order(const json_t *config, const json_t *adapter, const strings *names, struct param_place *places,
                       struct error *err)
{
    if (check_family(config, err) < 0 || check_adapter(adapter, err) < 0)
        return -1;
    const struct family *family = family_of(config);
    struct ordering ordering = {
        .family = family,
        .modules = family->modules,
        .params = adapter ? LORA_PARAMS : MODULE_PARAMS,
        .is_adapter = adapter != NULL,
        .is_tied = !adapter && architecture_ties(config),
    };
    vec_each (name, names)
        map_put(&ordering.given, table_name(&ordering, *name), *name);
    int rc = order_names(&ordering, names, places, err);
    if (rc < 0 && family->unfused_modules) {
        struct error ignored;
        ordering.modules = family->unfused_modules;
        rc = order_names(&ordering, names, places, &ignored);
    }
    map_free(&ordering.given);
    arena_free(&ordering.arena);
    return rc;
}

bool architecture_is_known(const json_t *config)
{
    return family_of(config) != NULL;
}

bool architecture_ties(const json_t *config)
{
    const json_t *tied = json_object_get(config, "tie_word_embeddings");
    return tied ? json_is_true(tied) : family_of(config) && family_of(config)->tied_by_default;
}

bool architecture_has_name(const json_t *config, const char *name, int64_t *layer)
{
    const struct family *family = family_of(config);
    const char *const *const lists[] = {family->modules, family->unfused_modules};
    for (size_t i = 0; i < COUNT_OF(lists) && lists[i]; i++) {
        struct ordering ordering = {.modules = lists[i], .params = MODULE_PARAMS};
        struct sort_key key;
        for (int64_t module = 0; lists[i][module]; module++) {
            if (!match_module(&ordering, module, table_name(&ordering, name), &key))
                continue;
            *layer = strchr(lists[i][module], '#') ? key.at[1] : *layer;
            return true;
        }
    }
    return false;
}

bool architecture_has_prefix(const char *name)
{
    return table_name(&(struct ordering){0}, name) != name;
}

/* Gives 1000 * major + minor, or -1. */
static int64_t release_of(const char *version)
{
    int64_t numbers[2];
    char start[8] = "";
    const char *dot = version ? strchr(version, '.') : NULL;
    size_t length = dot ? (size_t)(dot - version) + 1 + strcspn(dot + 1, ".") : 0;
    if (!dot || length >= sizeof start)
        return -1;
    memcpy(start, version, length);
    return text_scan(start, "#.#", numbers) && numbers[1] < 1000 ? 1000 * numbers[0] + numbers[1] : -1;
}

int architecture_check_release(const json_t *config, const json_t *adapter, struct error *err)
{
    const char *version = json_get_text(config, "transformers_version"), *peft = json_get_text(adapter, "peft_version");
    if ((adapter ? check_adapter(adapter, err) : check_family(config, err)) < 0)
        return -1;
    /* An adapter's config.json is that of its base model, which says nothing of the release that trained it. */
    if (!adapter && (release_of(version) < OLDEST_TRANSFORMERS || release_of(version) > NEWEST_TRANSFORMERS))
        return fail(err, EINVAL,
                    "config.json: the order of the parameters is known for transformers %d.%d to %d.%d, but not for %s",
                    OLDEST_TRANSFORMERS / 1000, OLDEST_TRANSFORMERS % 1000, NEWEST_TRANSFORMERS / 1000,
                    NEWEST_TRANSFORMERS % 1000, version ? version : "a file without transformers_version");
    if (peft && (release_of(peft) < 0 || release_of(peft) > NEWEST_PEFT))
        return fail(err, EINVAL,
                    "adapter_config.json: the order of the parameters is known up to PEFT %d.%d, but not for %s",
                    NEWEST_PEFT / 1000, NEWEST_PEFT % 1000, peft);
    return 0;
}

bool architecture_release_fuses(const json_t *config)
{
    return release_of(json_get_text(config, "transformers_version")) >= FIRST_FUSING_TRANSFORMERS;
}
