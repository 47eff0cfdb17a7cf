/* The statements of a mapping file. */
#include "base/checked.h"
#include "base/nearest.h"
#include "mapping/layout.h"
#include "mapping/names.h"
#include "mapping/words.h"

enum { MOST_STATEMENTS = 10000, MOST_CHOICES = 16, LONGEST_TEXT = 1 << 20 };

struct parser {
    struct mapping *mapping;
    struct arena *arena;
    struct words words;
    struct scope scope;
    const char *prefixes[2]; /* of the own names, and of Hugging Face's */
    bool is_included;
    const char *as_family; /* an included file is read as for this family; or NULL */
    bool is_passed_over;   /* the section is for other families than that */
};

static int parse_file(struct parser *parser, const struct embedded *file, struct error *err);

static int check_name(const char *name, struct binding *binding, struct error *err)
{
    return name_placeholders(name, binding)
               ? 0
               : fail(err, EINVAL, "%s: a name can have up to %d different placeholders, each written like {layer}",
                      name, MOST_PLACEHOLDERS);
}

/* Takes the names up to the end of the statement or the word `stop`, which may be NULL. */
static const char **take_list(struct parser *parser, const char *stop)
{
    struct words *words = &parser->words;
    const char **list = arena_alloc(parser->arena, words->all.count + 1, sizeof *list), **end = list;
    while (!text_is(words_peek(words), stop) && (*end = words_take_name(words))) {
        end++;
        words_take(words, ",");
    }
    return list;
}

static int parse_arch(struct parser *parser, struct error *err)
{
    const char *name = words_take_name(&parser->words);
    if (!name || strchr(name, '/') || text_is(name, "hf") || text_is(name, "layers"))
        return fail(err, EINVAL, "`arch` needs a name of its own, without a slash, such as `arch my-trainer`");
    parser->mapping->arch = parser->mapping->arch ? parser->mapping->arch : name;
    return 0;
}

static int parse_family(struct parser *parser, struct error *err)
{
    const char **list = take_list(parser, NULL);
    for (const char **family = list; *family && !parser->as_family; family++)
        vec_push(&parser->mapping->families, *family);
    return *list ? 0 : words_fail(&parser->words, "the model_type of a config.json", err);
}

static bool is_listed(const char *const *list, const char *word)
{
    while (*list && !text_is(*list, word))
        list++;
    return *list != NULL;
}

static int parse_for(struct parser *parser, struct error *err)
{
    const char **families = take_list(parser, "if");
    if (!*families)
        return words_fail(&parser->words, "`all`, or some families", err);
    parser->scope.option = parser->scope.choice = NULL;
    if (words_take(&parser->words, "if") && !(parser->scope.option = words_take_name(&parser->words)))
        return words_fail(&parser->words, "a key of config.json", err);
    if (parser->scope.option && words_take(&parser->words, "=") &&
        !(parser->scope.choice = words_take_name(&parser->words)))
        return words_fail(&parser->words, "a value", err);
    bool is_for_all = is_listed(families, "all");
    parser->is_passed_over = parser->as_family && !is_for_all && !is_listed(families, parser->as_family);
    parser->scope.families = is_for_all || parser->as_family ? NULL : families;
    return 0;
}

static int parse_include(struct parser *parser, struct error *err)
{
    const char *name = words_take_name(&parser->words);
    struct parser inner = {.mapping = parser->mapping, .arena = parser->arena, .is_included = true};
    if (!name || (words_take(&parser->words, "as") && !(inner.as_family = words_take_name(&parser->words))))
        return words_fail(&parser->words, name ? "a family" : "the name of a built-in mapping", err);
    if (parser->is_included || parser->scope.families || parser->scope.option)
        return fail(err, EINVAL, "`include` cannot stand under a `for`; put `for all` before it");
    struct buffer known = {0};
    const struct embedded *file = BUILT_IN_MAPPINGS;
    for (; file->name && !text_is(text_after(file->name, name), ".map"); file++)
        buffer_printf(&known, " %.*s", (int)strcspn(file->name, "."), file->name);
    int rc = file->name
                 ? parse_file(&inner, file, err)
                 : fail(err, EINVAL, "no built-in mapping is called %s; there are:%s", name, buffer_text(&known));
    buffer_free(&known);
    return rc;
}

static int parse_prefix(struct parser *parser, struct error *err)
{
    struct words *words = &parser->words;
    return (parser->prefixes[0] = words_take_name(words)) && words_take(words, "=") &&
                   (parser->prefixes[1] = words_take_name(words))
               ? 0
               : words_fail(words, "`prefix OWN = HF`", err);
}

static int parse_stacked(struct parser *parser, struct error *err)
{
    struct words *words = &parser->words;
    struct stack stack = {.scope = parser->scope, .numbered = words_take_name(words)};
    struct binding binding;
    int64_t axis = 0;
    if (!stack.numbered || !words_take(words, "as") || !(stack.stacked = words_take_name(words)))
        return words_fail(words, "`stacked layers.{layer} as layers`", err);
    const char *number = words_take(words, "axis") ? words_take_name(words) : "0";
    if (!number || !text_to_count(number, &axis) || axis >= MAX_AXES)
        return fail(err, EINVAL, "`axis` needs a number from 0 to %d", MAX_AXES - 1);
    if (check_name(stack.numbered, &binding, err) < 0)
        return -1;
    if (binding.count != 1 || strpbrk(stack.stacked, "{}"))
        return fail(err, EINVAL, "`stacked` needs one placeholder before `as`, and none after it");
    stack.axis = (int)axis;
    if (!parser->is_passed_over)
        vec_push(&parser->mapping->stacks, stack);
    return 0;
}

static void add_fact(struct parser *parser, facts *list, const char *name, const char **words)
{
    if (!parser->is_passed_over)
        vec_push(list, (struct fact){.scope = parser->scope, .name = name, .words = words});
}

/* Takes `NAME = A or B ...`, where each choice is one word or, if `with_operators`, also `A / B` or `A * B`. */
static int parse_choices(struct parser *parser, facts *list, bool with_operators, struct error *err)
{
    struct words *words = &parser->words;
    const char *name = words_take_name(words);
    if (!name || !words_take(words, "="))
        return words_fail(words, name ? "'='" : "a name", err);
    const char **choices = arena_alloc(parser->arena, words->all.count, sizeof *choices);
    size_t first = words->next;
    do {
        bool has_operand = words_take_name(words);
        if (has_operand && with_operators && (words_take(words, "/") || words_take(words, "*")))
            has_operand = words_take_name(words);
        if (!has_operand)
            return words_fail(words, "a value", err);
    } while (words_take(words, "or"));
    memcpy(choices, words->all.at + first, (words->next - first) * sizeof *choices);
    add_fact(parser, list, name, choices);
    return 0;
}

static int parse_size(struct parser *parser, struct error *err)
{
    return parse_choices(parser, &parser->mapping->sizes, true, err);
}

static int parse_require(struct parser *parser, struct error *err)
{
    return parse_choices(parser, &parser->mapping->requirements, false, err);
}

/* Takes a name on the own side, which is 0, or on Hugging Face's, which is 1. */
static int take_name(struct parser *parser, int side, const char **name, struct error *err)
{
    *name = words_take_name(&parser->words);
    if (!*name)
        return words_fail(&parser->words, "a tensor's name", err);
    if (**name == '.' && !parser->prefixes[side])
        return fail(err, EINVAL, "%s starts with a dot, but no `prefix` comes before it", *name);
    *name = **name == '.' ? arena_format(parser->arena, "%s%s", parser->prefixes[side], *name) : *name;
    return 0;
}

static int parse_drop(struct parser *parser, struct error *err)
{
    static const char *always[] = {NULL}, *if_zero[] = {"zero", NULL};
    const char *name;
    if (take_name(parser, 0, &name, err) < 0 || check_name(name, &(struct binding){0}, err) < 0)
        return -1;
    bool has_condition = words_take(&parser->words, "if");
    if (has_condition && !words_take(&parser->words, "zero"))
        return words_fail(&parser->words, "`zero`", err);
    add_fact(parser, &parser->mapping->dropped, name, has_condition ? if_zero : always);
    return 0;
}

static int parse_expect(struct parser *parser, struct error *err)
{
    struct binding binding;
    const char *name;
    if (take_name(parser, 1, &name, err) < 0 || check_name(name, &binding, err) < 0)
        return -1;
    add_fact(parser, &parser->mapping->expected, name_fill(parser->arena, name, &binding), NULL);
    return 0;
}

static int parse_scale(struct parser *parser, struct error *err)
{
    struct words *words = &parser->words;
    const char *name, **factor = arena_alloc(parser->arena, 3, sizeof *factor);
    if (take_name(parser, 1, &name, err) < 0 || check_name(name, &(struct binding){0}, err) < 0)
        return -1;
    if (!words_take(words, "by") || !(factor[0] = words_take_name(words)))
        return words_fail(words, "`by` and a factor", err);
    char *end;
    double number = strtod(factor[0], &end);
    if (text_is(factor[0], "sqrt")
            ? !words_take(words, "(") || !(factor[1] = words_take_name(words)) || !words_take(words, ")")
            : *end || !(number >= 1e-9 && number <= 1e9))
        return fail(err, EINVAL, "a factor is a number from 1e-9 to 1e9, or the root of a size, as in sqrt(head)");
    add_fact(parser, &parser->mapping->scales, name, factor);
    return 0;
}

static int parse_others(struct parser *parser, struct error *err)
{
    parser->mapping->keeps_others = true;
    return words_take(&parser->words, "same") ? 0 : words_fail(&parser->words, "`same`", err);
}

static int parse_ties(struct parser *parser, struct error *err)
{
    parser->mapping->ties_twice = true;
    return words_take(&parser->words, "twice") ? 0 : words_fail(&parser->words, "`twice`", err);
}

/* Replaces each `{a|b}` of a name by its choice of this number. `choices` is how many they have, or 0 before the first.
 */
static int choose(struct arena *arena, const char **name, size_t number, size_t *choices, struct error *err)
{
    for (const char *bar; *name && (bar = strchr(*name, '|'));) {
        const char *open = memrchr(*name, '{', (size_t)(bar - *name)), *close = strchr(bar, '}');
        if (!open || !close || open + strcspn(open, "}") != close)
            return fail(err, EINVAL, "%s: choices stand in braces, as in {weight|bias}", *name);
        char *rest = arena_strndup(arena, open + 1, (size_t)(close - open - 1));
        const char *chosen = "";
        size_t count = 0;
        for (const char *choice; (choice = strsep(&rest, "|")); count++)
            chosen = count == number ? choice : chosen;
        if (count > MOST_CHOICES || (*choices && count != *choices))
            return fail(err, EINVAL, "%s: all braces of a rule need the same number of choices, at most %d", *name,
                        MOST_CHOICES);
        *choices = count;
        *name = arena_format(arena, "%.*s%s%s", (int)(open - *name), *name, chosen, close + 1);
    }
    return 0;
}

static int check_names(const struct rule *rule, struct error *err)
{
    struct binding own, other;
    if (check_name(rule->own.name, &own, err) < 0)
        return -1;
    for (size_t i = 0; i < rule->count + (rule->witness != NULL); i++) {
        const char *name = i < rule->count ? rule->parts[i].name : rule->witness;
        if (check_name(name, &other, err) < 0)
            return -1;
        if (!name_is_bound(name, &own) || (i < rule->count && other.count != own.count))
            return fail(err, EINVAL, "%s and %s need the same placeholders", rule->own.name, name);
        for (size_t earlier = 0; earlier < i && i < rule->count; earlier++)
            if (text_is(name, rule->parts[earlier].name))
                return fail(err, EINVAL, "%s comes twice", name);
    }
    return 0;
}

static int add_choices(struct parser *parser, const struct rule *written, struct error *err)
{
    struct arena *arena = parser->arena;
    for (size_t number = 0, choices = 0; number == 0 || number < choices; number++) {
        struct rule rule = *written;
        rule.parts = arena_copy(arena, rule.parts, rule.count * sizeof *rule.parts);
        for (size_t i = 0; i < rule.count; i++)
            if (choose(arena, &rule.parts[i].name, number, &choices, err) < 0)
                return -1;
        if (choose(arena, &rule.own.name, number, &choices, err) < 0 ||
            choose(arena, &rule.witness, number, &choices, err) < 0 || check_names(&rule, err) < 0)
            return -1;
        if (!parser->is_passed_over)
            vec_push(&parser->mapping->rules, rule);
    }
    return 0;
}

static int take_side(struct parser *parser, int which, struct side *side, struct error *err)
{
    return take_name(parser, which, &side->name, err) < 0
               ? -1
               : words_take_pattern(&parser->words, parser->arena, &side->pattern, err);
}

static const struct {
    const char *word;
    int (*parse)(struct parser *parser, struct error *err);
} STATEMENTS[] = {
    {"arch", parse_arch},     {"family", parse_family},   {"for", parse_for},       {"include", parse_include},
    {"prefix", parse_prefix}, {"stacked", parse_stacked}, {"size", parse_size},     {"require", parse_require},
    {"drop", parse_drop},     {"expect", parse_expect},   {"others", parse_others}, {"ties", parse_ties},
    {"scale", parse_scale},
};

static int parse_rule(struct parser *parser, struct error *err)
{
    struct words *words = &parser->words;
    struct side parts[MOST_PARTS] = {0};
    struct rule rule = {.scope = parser->scope, .parts = parts};
    if (take_side(parser, 0, &rule.own, err) < 0)
        return -1;
    if (!words_take(words, "=")) {
        struct nearest nearest = {rule.own.name};
        for (size_t i = 0; i < COUNT_OF(STATEMENTS); i++)
            nearest_consider(&nearest, STATEMENTS[i].word);
        return nearest.best
                   ? fail(err, EINVAL, "there is no statement `%s`; the nearest is `%s`", rule.own.name, nearest.best)
                   : words_fail(words, "'=' and Hugging Face's name", err);
    }
    do {
        if (rule.count == MOST_PARTS)
            return fail(err, EINVAL, "a tensor can be cut into at most %d parts", MOST_PARTS);
        if (take_side(parser, 1, &parts[rule.count++], err) < 0)
            return -1;
    } while (words_take(words, ","));
    if (words_take(words, "if") && take_name(parser, 1, &rule.witness, err) < 0)
        return -1;
    return layout_check_rule(&rule, parser->arena, err) < 0 ? -1 : add_choices(parser, &rule, err);
}

/* A tensor may be called `size`, so a word that a pattern or `=` follows starts a rule. */
static int parse_statement(struct parser *parser, struct error *err)
{
    struct words *words = &parser->words;
    int (*parse)(struct parser *, struct error *) = parse_rule;
    bool is_rule = words->all.count > 1 && strchr("=[", *words->all.at[1]);
    for (size_t i = 0; i < COUNT_OF(STATEMENTS) && !is_rule && parse == parse_rule; i++)
        parse = words_take(words, STATEMENTS[i].word) ? STATEMENTS[i].parse : parse;
    if (parse(parser, err) < 0)
        return -1;
    if (parser->mapping->rules.count + parser->mapping->sizes.count > MOST_STATEMENTS)
        return fail(err, EINVAL, "it is past the limit of %d rules and sizes", MOST_STATEMENTS);
    return words_peek(words) ? words_fail(words, "the end of the line", err) : 0;
}

static int parse_file(struct parser *parser, const struct embedded *file, struct error *err)
{
    int rc = 0;
    parser->words.rest = file->text;
    while (rc == 0 && words_advance(&parser->words, parser->arena)) {
        parser->scope.place = arena_format(parser->arena, "%s:%zu", file->name, parser->words.line);
        vec_each (word, &parser->words.all)
            if (strlen(*word) > MAX_KEY_BYTES)
                rc = fail(err, EINVAL, "a word is past the limit of %d bytes", MAX_KEY_BYTES);
        if (rc < 0 || parse_statement(parser, err) < 0)
            rc = fail_in(err, "%s", parser->scope.place);
    }
    vec_free(&parser->words.all);
    return rc;
}

int mapping_parse(struct mapping *mapping, const struct embedded *file, struct error *err)
{
    *mapping = (struct mapping){0};
    mapping->file = arena_strdup(&mapping->arena, file->name);
    if (strlen(file->text) > LONGEST_TEXT)
        return fail(err, EINVAL, "%s: is over 1 MiB, which no mapping file is", file->name);
    if (parse_file(&(struct parser){.mapping = mapping, .arena = &mapping->arena}, file, err) < 0)
        return -1;
    if (!mapping->arch)
        return fail(err, EINVAL, "%s: needs a line such as `arch my-trainer`, which names its architecture",
                    file->name);
    return mapping->rules.count ? 0 : fail(err, EINVAL, "%s: has no rule, such as `OWN_NAME = HF_NAME`", file->name);
}

void mapping_free(struct mapping *mapping)
{
    vec_free(&mapping->families);
    vec_free(&mapping->rules);
    vec_free(&mapping->stacks);
    vec_free(&mapping->sizes);
    vec_free(&mapping->requirements);
    vec_free(&mapping->dropped);
    vec_free(&mapping->expected);
    vec_free(&mapping->scales);
    arena_free(&mapping->arena);
}

bool mapping_has_family(const struct mapping *mapping, const json_t *config)
{
    bool has = !config || !mapping->families.count;
    vec_each (family, &mapping->families)
        has |= text_is(*family, json_get_text(config, "model_type"));
    return has;
}

/* The key may lie one level down, since releases of transformers keep RoPE's settings in objects of different names. */
static bool has_choice(const json_t *config, const char *key, const char *choice)
{
    const char *name;
    const json_t *member;
    bool has = text_is(json_get_text(config, key), choice);
    json_object_foreach ((json_t *)config, name, member)
        has |= text_is(json_get_text(member, key), choice);
    return has;
}

bool scope_holds(const struct scope *scope, const json_t *config)
{
    return !config || ((!scope->families || is_listed(scope->families, json_get_text(config, "model_type"))) &&
                       (!scope->option || (scope->choice ? has_choice(config, scope->option, scope->choice)
                                                         : json_is_true(json_object_get(config, scope->option)))));
}
