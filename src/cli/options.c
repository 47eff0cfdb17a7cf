/* The options of all commands, in one table that also gives their help and their -o spellings. */
#include <float.h>
#include <getopt.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>

#include "base/checked.h"
#include "base/nearest.h"
#include "cli/cli.h"
#include "store/disk.h"

typedef int option_parser(struct invocation *call, const char *value, struct error *err);

static const char *resolved(struct invocation *call, const char *path)
{
    char *whole = path_resolve(path);
    const char *kept = arena_strdup(&call->arena, whole);
    free(whole);
    return kept;
}

static char *read_file(struct invocation *call, const char *path, struct error *err)
{
    struct buffer text = {0};
    char *kept = disk_read_text(path, &text, err) < 0 ? NULL : arena_strdup(&call->arena, buffer_text(&text));
    buffer_free(&text);
    return kept;
}

static int parse_state(struct invocation *call, const char *value, struct error *err)
{
    call->settings.state = resolved(call, value);
    return *value ? 0 : fail(err, EINVAL, "--state needs a folder");
}

static int parse_names(struct invocation *call, const char *value, struct error *err)
{
    char *text = read_file(call, value, err);
    call->settings.naming.names_file = value;
    call->settings.naming.names.count = 0;
    if (text)
        text_lines(text, &call->settings.naming.names);
    return text ? 0 : fail_in(err, "--names");
}

static int parse_view(struct invocation *call, const char *value, struct error *err)
{
    const char *file = strchr(value, '=');
    if (!file || file == value || memchr(value, '/', (size_t)(file - value)))
        return fail(err, EINVAL, "--view %s: must be NAME=FILE", value);
    struct named_view view = {
        arena_strndup(&call->arena, value + (*value == '@'), (size_t)(file - value) - (*value == '@')),
        read_file(call, file + 1, err)};
    struct spec spec = {0};
    int rc = !view.text                                      ? fail_in(err, "--view")
             : spec_parse(&spec, view.text, "\r\n", err) < 0 ? fail_in(err, "%s", file + 1)
                                                             : 0;
    spec_free(&spec);
    vec_each (other, &call->settings.views)
        if (text_is(other->name, view.name))
            rc = fail(err, EINVAL, "--view: the name %s is given twice", view.name);
    vec_push(&call->settings.views, view);
    return rc;
}

static int parse_form(struct invocation *call, const char *value, struct error *err)
{
    call->settings.form = form_of_name(arena_format(&call->arena, ".%s", value));
    return call->settings.form < FORM_COUNT
               ? 0
               : fail(err, EINVAL, "--form %s: must be npy, bin, safetensors or pt", value);
}

static int parse_assets(struct invocation *call, const char *value, struct error *err)
{
    struct stat status;
    call->settings.naming.assets = call->settings.exports.hf_assets = resolved(call, value);
    return stat(value, &status) == 0 && S_ISDIR(status.st_mode)
               ? 0
               : fail(err, ENOTDIR, "--hf-assets %s: is not a folder", value);
}

static int parse_optimizer(struct invocation *call, const char *value, struct error *err)
{
    return (call->settings.overlay.chosen = optimizer_named(value, err)) ? 0 : -1;
}

static int parse_step(struct invocation *call, const char *value, struct error *err)
{
    int64_t *step = arena_new(&call->arena, int64_t);
    call->settings.overlay.step = step;
    return text_to_count(value, step) && *step <= (int64_t)1 << DBL_MANT_DIG
               ? 0
               : fail(err, EINVAL, "--step %s: must be a count, from 0 up", value);
}

static int parse_target(struct invocation *call, const char *value, struct error *err)
{
    error_set(err, EINVAL, "--to %s: must be one of", value);
    for (const struct target *target = TARGETS; target < TARGETS + TARGET_COUNT; target++) {
        call->settings.exports.target = target;
        if (text_is(target->name, value))
            return 0;
        error_append(err, " %s,", target->name);
    }
    error_append(err, " and any other layout needs --like TEMPLATE");
    return -1;
}

static int parse_world_size(struct invocation *call, const char *value, struct error *err)
{
    int64_t *size = &call->settings.exports.world_size;
    return text_to_count(value, size) && *size > 0 && *size <= MAX_RANKS
               ? 0
               : fail(err, EINVAL, "--world-size %s: must be a count, from 1 to %d", value, MAX_RANKS);
}

static int parse_threads(struct invocation *call, const char *value, struct error *err)
{
    (void)call;
    int64_t count;
    if (!text_to_count(value, &count) || count < 1)
        return fail(err, EINVAL, "--threads %s: must be a count, from 1 up", value);
    threads_set_count((size_t)count);
    return 0;
}

static int parse_no_readahead(struct invocation *call, const char *value, struct error *err)
{
    (void)call, (void)value, (void)err;
    storage_forbid_overlap();
    return 0;
}

static int parse_direct_io(struct invocation *call, const char *value, struct error *err)
{
    (void)value, (void)err;
    call->mount.direct_io = DIRECT_IO_ON;
    return 0;
}

static int parse_cached_io(struct invocation *call, const char *value, struct error *err)
{
    (void)value, (void)err;
    call->mount.direct_io = DIRECT_IO_OFF;
    return 0;
}

static int parse_set(struct invocation *call, const char *value, struct error *err)
{
    const char *text = strchr(value, '=');
    json_t *parsed = text ? json_parse(text + 1, strlen(text + 1), "", err) : NULL;
    if (!parsed)
        return fail(err, EINVAL, "--set %s: must be OPTION=JSON, such as lr=3e-4 or betas=[0.9,0.95]", value);
    call->group_options = call->group_options ? call->group_options : json_object();
    return json_object_set_new(call->group_options, arena_strndup(&call->arena, value, (size_t)(text - value)),
                               parsed) < 0
               ? fail(err, EINVAL, "--set %s: is not text", value)
               : 0;
}

static int parse_top(struct invocation *call, const char *value, struct error *err)
{
    return text_to_count(value, &call->top) && call->top > 0
               ? 0
               : fail(err, EINVAL, "--top %s: must be a count, from 1 up", value);
}

static int parse_tolerance(const char *name, const char *value, double *tolerance, struct error *err)
{
    char *end;
    *tolerance = strtod(value, &end);
    return end > value && !*end && *tolerance >= 0 && isfinite(*tolerance)
               ? 0
               : fail(err, EINVAL, "%s %s: must be a number, not negative", name, value);
}

static int parse_rtol(struct invocation *call, const char *value, struct error *err)
{
    return parse_tolerance("--rtol", value, &call->rtol, err);
}

static int parse_atol(struct invocation *call, const char *value, struct error *err)
{
    return parse_tolerance("--atol", value, &call->atol, err);
}

static option_parser parse_mount_options;

#define FIELD(name) .field = offsetof(struct invocation, name)

/* Without a parser, an option sets its field: a bool, or if it takes a value, a string. */
static const struct option_row {
    const char *name, *value;
    unsigned takers; /* 0 for all */
    const char *help;
    option_parser *parse;
    size_t field;
    const char *alias; /* Another spelling, which the help does not show. */
} OPTIONS[] = {
    {"--to", "TARGET", TAKES_CONVERT, "hf, trainer, trainer-fsdp, dcp or universal", parse_target},
    {"--world-size", "N", TAKES_CONVERT, "the new job's number of ranks, with --to", parse_world_size},
    {"--dtype", "T", TAKES_CONVERT, "the weights' dtype, with --to hf", FIELD(dtype)},
    {"--json", NULL, TAKES_JSON, "print JSON", FIELD(json)},
    {"-f", NULL, TAKES_MOUNT, "stay in the foreground", FIELD(foreground), .alias = "--foreground"},
    {"-o", "OPTIONS", TAKES_MOUNT,
     "FUSE options (ro, allow_other, auto_unmount) and any option here, without its dashes", parse_mount_options},
    {"--allow-overwrite", NULL, TAKES_MOUNT, "let writes replace saved tensors, in the overlay",
     FIELD(settings.overlay.allow_overwrite)},
    {"--direct-io", NULL, TAKES_MOUNT, "bypass the page cache, even where shared mappings then fail", parse_direct_io},
    {"--no-direct-io", NULL, TAKES_MOUNT, "read through the page cache", parse_cached_io},
    {"--as", "SPEC", TAKES_VIEW, "work on this view, such as dtype=bfloat16 or weights=master", FIELD(as)},
    {"--tree", NULL, TAKES_LS, "list the folder of the tree at PATH instead, as a mount would", FIELD(tree)},
    {"--missing", NULL, TAKES_LS, "only the states that priming would make", FIELD(missing)},
    {"--link", NULL, TAKES_EXPORT, "link the checkpoint's own files of export/dcp instead of copying them",
     FIELD(link)},
    {"--part", "I/N|auto", TAKES_EXPORT, "write share I of N (from 0); auto reads torchrun's or Slurm's variables",
     FIELD(part)},
    {"--all", NULL, TAKES_PRIME, "every floating-point weight, for a checkpoint without groups", FIELD(all)},
    {"--set", "OPTION=JSON", TAKES_PRIME, "an option of the group that is made for a checkpoint without an optimizer",
     parse_set},
    {"--step", "N", TAKES_PRIME | TAKES_MOUNT | TAKES_CONVERT,
     "the number of forward passes so far, for TorchRec's iter", parse_step},
    {"--dry-run", NULL, TAKES_PRIME | TAKES_CONVERT, "show what would be done, and write nothing", FIELD(dry_run)},
    {"--inexact", NULL, TAKES_PRIME | TAKES_MOUNT | TAKES_EXPORT | TAKES_CAT | TAKES_VIEW,
     "go on where the result will not be exact, as with a stale master", FIELD(settings.overlay.inexact)},
    {"--sort", "COLUMN", TAKES_STATS, "largest first; smallest first for min, and natural order for text", FIELD(sort)},
    {"--top", "N", TAKES_STATS, "only the first N rows", parse_top},
    {"--resumable", NULL, TAKES_CHECK, "also fail if a part that the trainer needs is absent", FIELD(resumable)},
    {"--rtol", "X", TAKES_DIFF, "relative tolerance, as in torch.allclose (default 0)", parse_rtol},
    {"--atol", "X", TAKES_DIFF, "absolute tolerance (default 0)", parse_atol},

    {"--state", "DIR", 0, "keep the index and the overlay here", parse_state},
    {"--names", "FILE", 0, "the optimizer's parameters, one name a line in id order", parse_names},
    {"--names-from", "CKPT", 0, "take those names from the groups of another checkpoint of the model",
     FIELD(names_from)},
    {"--no-infer", NULL, 0, "never name the optimizer's ids from the model's order or config.json",
     FIELD(settings.naming.no_infer)},
    {"--model-key", "KEY", 0, "the container that holds the model", FIELD(settings.naming.model_key)},
    {"--optim-key", "KEY", 0, "the container that holds the optimizer", FIELD(settings.naming.optim_key)},
    {"--optimizer", "NAME", 0, "the optimizer, where the checkpoint does not show it", parse_optimizer},
    {"--no-overlay", NULL, 0, "read the checkpoint as saved, without what was primed or written",
     FIELD(settings.overlay.ignored)},
    {"--form", "FORM", 0, "list tensors as npy (default), bin, safetensors or pt", parse_form},
    {"--view", "NAME=FILE", 0, "make views/@NAME from a file with one term a line", parse_view},
    {"--like", "CKPT", 0, "the new job's checkpoint, whose layout export/resume and export/dcp take", FIELD(like)},
    {"--hf-assets", "DIR", 0, "where export/hf takes config.json and the tokenizer from", parse_assets},
    {"--threads", "N", 0, "threads to use (default: every core)", parse_threads},
    {"--no-readahead", NULL, 0, "one read at a time, even on slow storage", parse_no_readahead},
    {"--help", NULL, 0, "show this", FIELD(help), .alias = "-h"},
};

static bool is_taken(const struct option_row *option, unsigned takes)
{
    return !option->takers || option->takers & takes;
}

static const struct option_row *find_option(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++)
        if (text_is(OPTIONS[i].name, name) || text_is(OPTIONS[i].alias, name))
            return &OPTIONS[i];
    return NULL;
}

static int apply(struct invocation *call, const struct option_row *option, const char *value, struct error *err)
{
    if (!option->value != !value)
        return option->value ? fail(err, EINVAL, "%s needs a value: %s %s", option->name, option->name, option->value)
                             : fail(err, EINVAL, "%s takes no value", option->name);
    if (option->parse)
        return option->parse(call, value, err);
    if (value)
        memcpy((char *)call + option->field, &value, sizeof value);
    else
        *(bool *)((char *)call + option->field) = true;
    return 0;
}

static int parse_mount_options(struct invocation *call, const char *value, struct error *err)
{
    /* mount(8) and fstab add these; the mount is nosuid and nodev whatever they say. */
    static const char *const dropped[] = {"",          "dev",       "suid",         "defaults",  "auto",      "noauto",
                                          "user",      "users",     "nouser",       "nofail",    "_netdev",   "x-*",
                                          "comment=*", "*relatime", "*strictatime", "*diratime", "*lazytime", NULL};
    for (char *rest = arena_strdup(&call->arena, value), *word; (word = strsep(&rest, ","));) {
        char *name = arena_format(&call->arena, "--%.*s", (int)strcspn(word, "="), word);
        for (char *at = name; (at = strchr(at, '_'));)
            *at = '-';
        const struct option_row *option = find_option(name);
        if (option && is_taken(option, TAKES_MOUNT)) {
            if (apply(call, option, strchr(word, '=') ? strchr(word, '=') + 1 : NULL, err) < 0)
                return -1;
        } else if (!text_matches_any(word, dropped)) {
            call->settings.read_only = text_is(word, "ro") || (call->settings.read_only && !text_is(word, "rw"));
            vec_push(&call->mount.fuse, word);
        }
    }
    return 0;
}

static int unknown_option(const struct invocation *call, const char *name, struct error *err)
{
    struct nearest nearest = {name};
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++)
        if (is_taken(&OPTIONS[i], call->command->takes) && strlen(name) > 2)
            nearest_consider(&nearest, OPTIONS[i].name);
    if (nearest.best)
        return fail(err, EINVAL, "%s has no option %s; the nearest is %s", call->command->name, name, nearest.best);
    return fail(err, EINVAL, "%s has no option %s; see `ckptfs %s --help`", call->command->name, name,
                call->command->name);
}

/* What getopt_long needs to know of one command's options. A row may have two spellings. */
struct spellings {
    char letters[sizeof "-:" + 2 * COUNT_OF(OPTIONS) * sizeof "x::"];
    struct option words[2 * COUNT_OF(OPTIONS) + 1];
    size_t word_count;
};

/* An option that takes no value is declared with an optional one, so that apply() can refuse it by name. */
static void add_spelling(struct spellings *spellings, const char *name, bool takes_value)
{
    if (text_after(name, "--")) {
        spellings->words[spellings->word_count++] =
            (struct option){.name = name + 2, .has_arg = takes_value ? required_argument : optional_argument};
    } else if (name) {
        size_t used = strlen(spellings->letters);
        snprintf(spellings->letters + used, sizeof spellings->letters - used, "%c%s", name[1],
                 takes_value ? ":" : "::");
    }
}

int options_parse(struct invocation *call, int count, char **words, struct error *err)
{
    enum { OPERAND = 1, NO_VALUE = ':', UNKNOWN = '?' };
    struct spellings spellings = {.letters = "-:"}; /* Operands come in order, and getopt_long prints nothing. */
    for (const struct option_row *option = OPTIONS; option < OPTIONS + COUNT_OF(OPTIONS); option++) {
        if (is_taken(option, call->command->takes)) {
            add_spelling(&spellings, option->name, option->value);
            add_spelling(&spellings, option->alias, option->value);
        }
    }
    char **arguments = arena_alloc(&call->arena, (size_t)count + 2, sizeof *arguments);
    arguments[0] = arena_strdup(&call->arena, call->command->name);
    memcpy(arguments + 1, words, (size_t)count * sizeof *words);
    optind = 0;
    for (int at = 1, found; (found = getopt_long(count + 1, arguments, spellings.letters, spellings.words, NULL)) != -1;
         at = optind) {
        const char *word = arguments[at];
        if (found == OPERAND) {
            vec_push(&call->operands, word);
            continue;
        }
        /* The row is found by its whole name. An abbreviation is refused, since a later option could change its
         * meaning. */
        bool is_long = word[1] == '-';
        const char *name = arena_strndup(&call->arena, word, is_long ? strcspn(word, "=") : 2);
        const struct option_row *option = found == UNKNOWN ? NULL : find_option(name);
        if (!option || !is_taken(option, call->command->takes))
            return unknown_option(call, is_long ? name : word, err);
        if (apply(call, option, found == NO_VALUE ? NULL : optarg, err) < 0)
            return -1;
    }
    for (int at = optind; at <= count; at++) /* These follow "--". */
        vec_push(&call->operands, arguments[at]);
    return 0;
}

void options_describe(unsigned takes, struct buffer *out)
{
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++) {
        const struct option_row *option = &OPTIONS[i];
        if (takes ? option->takers & takes : !option->takers)
            buffer_printf(out, "  %s %-*s %s\n", option->name, 21 - (int)strlen(option->name),
                          option->value ? option->value : "", option->help);
    }
}

void invocation_free(struct invocation *call)
{
    index_free(call->like_index);
    glob_set_free(&call->globs);
    json_decref(call->group_options);
    vec_free(&call->operands);
    vec_free(&call->mount.fuse);
    vec_free(&call->settings.naming.names);
    vec_free(&call->settings.naming.group_sizes);
    vec_free(&call->settings.views);
    arena_free(&call->arena);
}
