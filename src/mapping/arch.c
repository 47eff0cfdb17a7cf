/* Finds out which mappings lead from a model to an architecture, and runs their steps in order. */
#include "base/checked.h"
#include "codec/pickle_json.h"
#include "mapping/passes.h"
#include "model/architecture.h"
#include "model/optax.h"
#include "store/disk.h"

struct route {
    struct mapper mapper;
    VEC(struct mapping) mappings;
    const json_t *args, *like_args;
    bool makes_config;         /* no file has the config, so it was made of those arguments */
    const struct model *model; /* as far as it has been mapped; NULL after a failure */
    struct error *err;
};

int arch_check_map(const struct embedded *file, struct error *err)
{
    struct mapping mapping;
    int rc = mapping_parse(&mapping, file, err);
    mapping_free(&mapping);
    return rc;
}

static int add_mapping(struct route *route, const struct embedded *file)
{
    vec_push(&route->mappings, (struct mapping){0});
    return mapping_parse(&route->mappings.at[route->mappings.count - 1], file, route->err);
}

static int load_mappings(struct route *route)
{
    vec_each (file, &route->mapper.options->maps)
        if (add_mapping(route, file) < 0)
            return -1;
    for (const struct embedded *file = BUILT_IN_MAPPINGS; file->name; file++)
        if (add_mapping(route, file) < 0)
            return -1;
    return 0;
}

static void route_free(struct route *route)
{
    vec_each (mapping, &route->mappings)
        mapping_free(mapping);
    vec_free(&route->mappings);
    arena_free(&route->mapper.arena);
}

/* The config. */

static void take_config(struct route *route, json_t *config)
{
    json_keep(&route->mapper.arena, config);
    route->mapper.config = json_is_object(config) ? config : NULL;
}

static int read_assets(struct route *route)
{
    const char *path = arena_format(&route->mapper.arena, "%s/config.json", route->mapper.options->assets);
    struct buffer text = {0};
    if (disk_read_text(path, &text, route->err) < 0) { /* The folder may hold only the tokenizer. */
        buffer_free(&text);
        return route->err->code == ENOENT ? 0 : -1;
    }
    json_t *config = json_parse(buffer_text(&text), text.length, path, route->err);
    buffer_free(&text);
    take_config(route, config);
    return config ? 0 : -1;
}

static void take_saved_config(struct route *route, const struct model *model)
{
    const struct entry *saved = model && !route->mapper.config ? model_find(model->saved, "extra/config") : NULL;
    if (saved)
        take_config(route, value_to_json(saved->value));
}

/* A config that a file holds comes before one made of arguments, since it also says how long the vocabulary is to be.
 */
static int find_config(struct route *route)
{
    struct mapper *mapper = &route->mapper;
    const struct model *model = route->model, *like = mapper->options->like;
    route->args = args_of(model, &mapper->arena);
    route->like_args = args_of(like, &mapper->arena);
    if (model->config)
        take_config(route, json_parse(model->config, strlen(model->config), "config.json", route->err));
    if (!mapper->config && mapper->options->assets && read_assets(route) < 0)
        return -1;
    take_saved_config(route, model);
    take_saved_config(route, like);
    route->makes_config = !mapper->config && (route->args || route->like_args);
    if (route->makes_config)
        mapper->config = args_to_config(route->args ? route->args : route->like_args, model, &mapper->arena);
    return 0;
}

static const char *json_text_in(struct arena *arena, const json_t *value, bool is_pretty)
{
    struct buffer text = {0};
    (is_pretty ? json_write_pretty : json_write)(&text, value);
    const char *kept = arena_strdup(arena, buffer_text(&text));
    buffer_free(&text);
    return kept;
}

static bool is_choice(const json_t *value, const char *word)
{
    char *end;
    double number = strtod(word, &end);
    bool is_off = json_is_null(value) || json_is_false(value);
    return text_is(word, "any") || text_is(word, json_string_value(value)) || (is_off && text_is(word, "false")) ||
           (json_is_true(value) && text_is(word, "true")) ||
           (json_is_number(value) && !*end && number == json_number_value(value));
}

/* A list passes if each of its items does. */
static bool is_allowed(const json_t *value, const char *const *words)
{
    bool all_pass = json_array_size(value) > 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        all_pass &= is_allowed(json_array_get(value, i), words);
    while (!is_choice(value, *words) && words[1])
        words += 2;
    return all_pass || is_choice(value, *words);
}

static int check_requirements(struct route *route, const struct mapping *mapping, const json_t *options,
                              const char *whose)
{
    struct map seen = {0};
    int rc = 0;
    vec_each (required, &mapping->requirements) {
        const json_t *value = json_object_get(options, required->name);
        if (rc < 0 || !value || map_get(&seen, required->name) || !scope_holds(&required->scope, route->mapper.config))
            continue;
        map_put(&seen, required->name, required);
        if (!is_allowed(value, required->words))
            rc = fail(route->err, EINVAL, "%s %s = %s, but the rules hold only for %s (%s); --map FILE adds your own",
                      whose, required->name, json_text_in(&route->mapper.arena, value, false), required->words[0],
                      required->scope.place);
    }
    map_free(&seen);
    return rc;
}

static int check_args(struct route *route, const json_t *args)
{
    struct mapper *mapper = &route->mapper;
    if (!args || args_check_config(args, mapper->config, false, route->err) == 0)
        return 0;
    struct error loose = *route->err;
    if (args_check_config(args, mapper->config, true, route->err) < 0)
        return -1;
    if (mapper->options->inexact) {
        problems_add(mapper->notes, PROBLEM_NOTE, "is inexact: %s", loose.text);
        return 0;
    }
    return fail(route->err, EINVAL, "%s; correct it there, or go on with --inexact", loose.text);
}

/* Gives the mapping of an architecture that is for the model's family, if its rules hold for these arguments. */
static const struct mapping *mapping_for(struct route *route, const char *arch, const json_t *args, const char *whose)
{
    const json_t *config = route->mapper.config;
    const struct mapping *found = NULL, *named = NULL;
    vec_each (mapping, &route->mappings) {
        named = text_is(mapping->arch, arch) ? mapping : named;
        found = !found && named == mapping && mapping_has_family(mapping, config) ? mapping : found;
    }
    if (!config && found && found->families.count)
        error_set(route->err, EINVAL,
                  "%s does not record the model's family or its heads; name a folder that has its config.json with "
                  "--hf-assets",
                  route->model->from->path);
    else if (!found)
        error_set(route->err, EINVAL, "no mapping between %s and hf is for the model_type '%s'; --map FILE adds one",
                  arch, json_get_text(config, "model_type") ? json_get_text(config, "model_type") : "");
    else if (check_requirements(route, found, args, whose) == 0 &&
             check_requirements(route, found, config, "config.json has") == 0 && check_args(route, args) == 0)
        return found;
    return NULL;
}

/* Which architecture a model has. */

struct guess {
    const struct mapping *mapping; /* the one that has most of the names, or NULL */
    bool is_sure;
};

/* A mapping that keeps other names shows by any one of its own, but only within its families. */
static struct guess guess_arch(struct route *route, const struct model *model)
{
    struct mapper *mapper = &route->mapper;
    struct guess guess = {0};
    size_t most = 0;
    vec_each (mapping, &route->mappings) {
        const json_t *config = mapping->keeps_others ? mapper->config : NULL;
        size_t count = 0, known = 0;
        if (mapping->keeps_others && mapping->families.count && !(config && mapping_has_family(mapping, config)))
            continue;
        model_each_param (param, model) {
            if (fqn_is_id(param->fqn) || !(param->weight || param->state_count))
                continue;
            count++;
            known += rules_find(mapping, config, stacks_first_name(mapper, mapping, param->fqn)) != NULL;
        }
        bool is_sure = mapping->keeps_others ? known > 0 : 2 * known > count;
        if (is_sure > guess.is_sure || (is_sure == guess.is_sure && known > most))
            guess = (struct guess){.mapping = mapping, .is_sure = is_sure}, most = known;
    }
    return guess;
}

static const char *sure_arch(struct guess guess)
{
    return guess.is_sure ? guess.mapping->arch : ARCH_HF;
}

static bool is_of_hf(const char *arch)
{
    return text_is(arch, ARCH_HF) || text_is(arch, ARCH_HF_FUSED);
}

/* Whether most names are as transformers has them, or a config.json was saved beside them. */
static bool looks_like_hf(const struct model *model)
{
    size_t count = 0, known = 0;
    model_each_param (param, model) {
        count += !fqn_is_id(param->fqn);
        known += architecture_has_prefix(param->fqn);
    }
    return 2 * known >= count || model_find(model->saved, "extra/config");
}

/* The steps. Each takes over the model so far, and does nothing after a failure. */

static void advance(struct route *route, const struct model *next)
{
    model_drop(route->model);
    route->model = next;
}

#define STEP(route, pass, ...) \
    ((route)->model ? advance(route, pass(&(route)->mapper, __VA_ARGS__, (route)->err)) : (void)0)

static void unstack(struct route *route, const struct mapping *mapping)
{
    vec_each (stack, &mapping->stacks)
        STEP(route, stack_undo, stack, route->model);
}

/* Gives the template before each of the mapping's stacks is undone, and last with none left. Each is NULL without a
 * template of this architecture. */
static const struct model **unstack_template(struct route *route, const struct mapping *mapping)
{
    struct mapper *mapper = &route->mapper;
    const struct model **levels = arena_alloc(&mapper->arena, mapping->stacks.count + 1, sizeof *levels);
    const struct model *like = mapper->options->like;
    levels[0] = like && text_is(sure_arch(guess_arch(route, like)), mapping->arch) ? like : NULL;
    for (size_t i = 0; i < mapping->stacks.count && levels[i]; i++) {
        levels[i + 1] = stack_undo(mapper, &mapping->stacks.at[i], levels[i], route->err);
        model_keep(&mapper->arena, levels[i + 1]);
        if (!levels[i + 1])
            advance(route, NULL);
    }
    return levels;
}

static void restack(struct route *route, const struct mapping *mapping, const struct model **levels)
{
    for (size_t i = mapping->stacks.count; i-- > 0;)
        STEP(route, stack_redo, &mapping->stacks.at[i], route->model, levels[i]);
}

static void explain(struct route *route, const struct mapping *mapping, const char *from, const char *to)
{
    const char *family = json_get_text(route->mapper.config, "model_type");
    if (route->mapper.options->explains)
        problems_add(route->mapper.notes, PROBLEM_NOTE, "has the names and layouts mapped from %s to %s, by %s%s%s",
                     from, to, mapping->file, family ? " for " : "", family ? family : "");
}

static void go_to_hf(struct route *route, const char *from)
{
    struct mapper *mapper = &route->mapper;
    if (route->makes_config)
        mapper->config_text = json_text_in(&mapper->arena, mapper->config, true);
    if (!text_is(from, ARCH_HF)) {
        const struct mapping *mapping = mapping_for(route, from, route->args, "the checkpoint was trained with");
        if (!mapping) {
            advance(route, NULL);
            return;
        }
        advance(route, optax_to_torch(route->model));
        if (text_is(from, ARCH_HF_FUSED))
            STEP(route, hf_fuse_weights, route->model);
        unstack(route, mapping);
        mapper->origin = mapper->is_round_trip ? route->model : NULL;
        STEP(route, rules_to_hf, mapping, route->model);
        STEP(route, scales_apply, mapping, true, route->model);
        explain(route, mapping, from, ARCH_HF);
    }
    STEP(route, hf_tie_once, route->model);
}

static void go_from_hf(struct route *route, const char *to)
{
    if (!route->model || text_is(to, ARCH_HF))
        return;
    const struct mapping *mapping = mapping_for(route, to, route->like_args, "the template's job has");
    if (!mapping) {
        advance(route, NULL);
        return;
    }
    const struct model **levels = unstack_template(route, mapping);
    if (mapping->ties_twice)
        STEP(route, hf_tie_twice, route->model);
    STEP(route, scales_apply, mapping, false, route->model);
    STEP(route, rules_from_hf, mapping, route->model, levels[mapping->stacks.count]);
    restack(route, mapping, levels);
    explain(route, mapping, ARCH_HF, to);
}

static bool fits(const struct model *model, const struct model *like)
{
    bool has_all = model != NULL;
    model_each_param (wanted, like) {
        const struct param *own = has_all && wanted->weight ? model_param(model, wanted->fqn) : NULL;
        has_all &= !wanted->weight || (own && own->shape && shape_equal(own->shape, wanted->shape));
    }
    return has_all;
}

static void go_round(struct route *route, const struct mapping *mapping)
{
    route->mapper.is_round_trip = true;
    go_to_hf(route, mapping->arch);
    go_from_hf(route, mapping->arch);
}

/* Within one architecture, as little as possible changes: nothing, or the stacks, or last the names and the padding. If
 * none of that gives the template's form, the model stays as it is, and the conversion lists the differences. */
static void go_within(struct route *route, const struct mapping *mapping)
{
    const struct model *like = route->mapper.options->like, *start = model_hold(route->model);
    const struct model **levels = unstack_template(route, mapping);
    if (!levels[0] && route->mapper.options->renames) {
        go_round(route, mapping);
    } else if (!levels[0]) {
        restack(route, mapping, levels);
    } else if (!fits(route->model, like)) {
        unstack(route, mapping);
        restack(route, mapping, levels);
        if (!fits(route->model, like)) {
            advance(route, model_hold(start));
            go_round(route, mapping);
        }
        if (!fits(route->model, like))
            advance(route, model_hold(start));
    }
    model_drop(start);
}

/* Only a model with experts has a fused form. */
static const char *hf_unless_fused(const struct route *route, const char *arch)
{
    bool has_form = !text_is(arch, ARCH_HF_FUSED);
    vec_each (mapping, &route->mappings)
        has_form |=
            route->mapper.config && text_is(mapping->arch, arch) && mapping_has_family(mapping, route->mapper.config);
    return has_form ? arch : ARCH_HF;
}

static void go(struct route *route, struct guess guess, const char *to)
{
    const char *from = sure_arch(guess);
    if (!guess.is_sure && !looks_like_hf(route->model)) {
        const struct param *first = model_next_param(route->model, NONE);
        if (!guess.mapping) {
            error_set(route->err, EINVAL,
                      "no mapping knows names such as %s; --map FILE adds one, and rename=FROM:TO before arch= takes "
                      "off a prefix",
                      first ? first->fqn : "these");
            advance(route, NULL);
            return;
        }
        from = guess.mapping->arch; /* Its rules then name what they do not cover. */
    }
    if (guess.mapping && text_is(from, to) && !is_of_hf(to)) {
        go_within(route, guess.mapping);
    } else {
        go_to_hf(route, from);
        go_from_hf(route, hf_unless_fused(route, to));
    }
}

static void route_begin(struct route *route, const struct model *model, const struct arch_options *options,
                        struct problems *notes, struct error *err)
{
    *route = (struct route){.mapper = {.options = options, .notes = notes}, .model = model_hold(model), .err = err};
    if (load_mappings(route) < 0 || find_config(route) < 0)
        advance(route, NULL);
}

void arch_list(const struct arch_options *options, struct arena *arena, strings *names)
{
    struct route route = {.mapper = {.options = options}, .err = &(struct error){0}};
    struct map seen = {0};
    vec_push(names, ARCH_HF);
    vec_push(names, ARCH_LAYERS);
    for (size_t i = 0, count = load_mappings(&route) < 0 ? 0 : route.mappings.count; i < count; i++) {
        const char *name = route.mappings.at[i].arch;
        if (!map_get(&seen, name))
            vec_push(names, arena_strdup(arena, name));
        map_put(&seen, name, name);
    }
    map_free(&seen);
    route_free(&route);
}

const char *arch_of(const struct model *model, const struct arch_options *options, struct arena *arena)
{
    struct route route;
    route_begin(&route, model, options, NULL, &(struct error){0});
    const char *arch = route.model ? sure_arch(guess_arch(&route, model)) : ARCH_HF;
    arch = is_of_hf(arch) ? NULL : arena_strdup(arena, arch);
    advance(&route, NULL);
    route_free(&route);
    return arch;
}

static int check_known(struct route *route, const char *arch)
{
    strings names = {0};
    struct buffer list = {0};
    bool is_known = false;
    arch_list(route->mapper.options, &route->mapper.arena, &names);
    vec_each (name, &names) {
        is_known |= text_is(*name, arch);
        buffer_printf(&list, "%s%s", list.length ? ", " : "", *name);
    }
    int rc = is_known
                 ? 0
                 : fail(route->err, ENOENT, "no architecture is called '%s'; there are %s, and --map FILE adds one",
                        arch, buffer_text(&list));
    vec_free(&names);
    buffer_free(&list);
    return rc;
}

const struct model *arch_show(const struct model *model, const char *arch, const struct arch_options *options,
                              struct problems *notes, struct error *err)
{
    struct route route;
    route_begin(&route, model, options, notes, err);
    if (route.model && check_known(&route, arch) < 0)
        advance(&route, NULL);
    struct guess guess = route.model ? guess_arch(&route, model) : (struct guess){0};
    if (route.model && !text_is(arch, ARCH_LAYERS))
        go(&route, guess, arch);
    else if (guess.mapping)
        unstack(&route, guess.mapping);
    route_free(&route);
    return route.model;
}

/* Between Hugging Face's own forms, a conversion moves the weights by itself, and needs a mapping only for states. */
static bool needs_mapping(const struct route *route, const char *from, const char *to)
{
    const struct model *like = route->mapper.options->like;
    if (!is_of_hf(from) || !is_of_hf(to))
        return !(like && text_is(to, ARCH_HF) && !looks_like_hf(like)) &&
               !(like && text_is(from, ARCH_HF) && !looks_like_hf(route->model));
    return like && !text_is(from, to) && like->state_count && route->model->state_count &&
           like->from->traits.named_by != NAMED_NONE && route->model->from->traits.named_by != NAMED_NONE;
}

const struct model *arch_convert(const struct model *model, const char *arch, const struct arch_options *options,
                                 struct problems *notes, struct error *err)
{
    struct route route;
    route_begin(&route, model, options, notes, err);
    if (route.model) {
        const json_t *config = route.mapper.config;
        struct guess guess = guess_arch(&route, model);
        const char *to = arch ? arch : sure_arch(guess_arch(&route, options->like));
        if (arch && text_is(arch, ARCH_HF_FUSED) && json_get_text(config, "transformers_version") &&
            !architecture_release_fuses(config))
            to = ARCH_HF;
        if (needs_mapping(&route, sure_arch(guess), to))
            go(&route, guess, to);
    }
    route_free(&route);
    return route.model;
}
