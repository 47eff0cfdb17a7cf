/* The options of the commands, in one table that also gives their help and their -o spellings. Those that every command
 * takes, which say how to read a checkpoint, are in tree/settings.c. */
#include <float.h>
#include <getopt.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>

#include "base/checked.h"
#include "base/nearest.h"
#include "cli/cli.h"

typedef int option_parser(struct invocation *call, const char *value, struct error *err);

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

static int parse_last(struct invocation *call, const char *value, struct error *err)
{
    return text_to_count(value, &call->merge.last) && call->merge.last > 0
               ? 0
               : fail(err, EINVAL, "--last %s: must be a count, from 1 up", value);
}

static int parse_ema(struct invocation *call, const char *value, struct error *err)
{
    return parse_tolerance("--ema", value, &call->merge.ema, err) == 0 && call->merge.ema > 0 && call->merge.ema <= 1
               ? 0
               : fail(err, EINVAL, "--ema %s: must be more than 0 and at most 1, such as 0.9", value);
}

static int parse_lora(struct invocation *call, const char *value, struct error *err)
{
    if (call->merge.lora)
        return fail(err, EINVAL, "--lora is given twice; merge one adapter, and then the next into the result");
    call->merge.lora = value;
    return 0;
}

static option_parser parse_mount_options;

#define FIELD(name) .field = offsetof(struct invocation, name)

/* Without a parser, an option sets its field: a bool, or if it takes a value, a string. Those that only `edit`
 * takes are listed in their order instead. */
static const struct option_row {
    const char *name, *value;
    unsigned takers; /* 0 for all */
    const char *help;
    option_parser *parse;
    size_t field;
    const char *alias; /* Another spelling, which the help does not show. */
    const struct reading_option *reading;
} OPTIONS[] = {
    {"--resize", "NAME:AXIS=N", TAKES_EDIT, "new rows get the old rows' mean; in a first moment, zero"},
    {"--reset-state", "GLOB", TAKES_EDIT, "start these parameters' states as a fresh optimizer does"},
    {"--drop", "GLOB", TAKES_EDIT, "drop parameters or extras; optim/NAME only takes one out of the optimizer"},
    {"--rename", "FROM:TO", TAKES_EDIT, "replace FROM at the start of names"},
    {"--tie", "NAME=NAME", TAKES_EDIT, "make the first another name of the second"},
    {"--drop-layer", "N", TAKES_EDIT, "drop a layer, and renumber the later ones"},
    {"--copy-layer", "N:M", TAKES_EDIT, "put a copy of layer N in as layer M, and renumber the later ones"},
    {"--set", "PATH=FILE", TAKES_EDIT, "give a tensor or a value, or add the parameter model/NAME"},
    {"--lr-scale", "X", TAKES_EDIT, "multiply the learning rate, in the groups and in the scheduler"},
    {"--last", NULL, TAKES_REVERT, "undo only the last `ckptfs edit`", FIELD(last)},
    {"-o", "OUT", TAKES_MERGE, "where to write it; it must not exist yet", FIELD(out), .alias = "--output"},
    {"--weights", "W,W,...", TAKES_MERGE, "how much each checkpoint counts; they are normalised", FIELD(merge.weights)},
    {"--last", "N", TAKES_MERGE, "CKPT is a run, and its last N steps are averaged", parse_last},
    {"--ema", "DECAY", TAKES_MERGE, "each checkpoint counts DECAY times as much as the next", parse_ema},
    {"--lora", "ADAPTER", TAKES_MERGE, "fold this adapter into CKPT", parse_lora},
    {"--lora-config", "FILE", TAKES_MERGE, "its adapter_config.json, if that is not in it", FIELD(merge.lora_config)},
    {"--path", "PATH", TAKES_MERGE, "write this path of the merged tree instead", FIELD(merge.path)},
    {"--to", "TARGET", TAKES_MERGE, "only hf, which is the default", parse_target},
    {"--to", "TARGET", TAKES_CONVERT, "hf, trainer, trainer-fsdp, dcp, megatron, universal or orbax", parse_target},
    {"--world-size", "N", TAKES_CONVERT, "the new job's number of ranks, with --to", parse_world_size},
    {"--megatron-args", "ARGS", TAKES_CONVERT, "the new job's arguments, with --to megatron",
     FIELD(settings.exports.megatron_args)},
    {"--dtype", "T", TAKES_CONVERT | TAKES_MERGE, "the weights' dtype, with --to hf", FIELD(dtype)},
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
    {"--dry-run", NULL, TAKES_EDIT | TAKES_MERGE | TAKES_PRIME | TAKES_CONVERT,
     "show what would be done, and write nothing", FIELD(dry_run)},
    {"--inexact", NULL, TAKES_EDIT | TAKES_PRIME | TAKES_MOUNT | TAKES_EXPORT | TAKES_CAT | TAKES_VIEW,
     "go on where the result will not be exact, as with a stale master", FIELD(settings.overlay.inexact)},
    {"--sort", "COLUMN", TAKES_STATS | TAKES_DIFF, "largest first; smallest first for min, and natural order for text",
     FIELD(sort)},
    {"--top", "N", TAKES_STATS | TAKES_DIFF | TAKES_TIMELINE, "only the first N rows", parse_top},
    {"--by", "PART", TAKES_STATS, "a row for each rank, row or layer", FIELD(by)},
    {"--all", NULL, TAKES_TIMELINE, "every tensor at every step, instead of the findings", FIELD(all)},
    {"--html", "FILE", TAKES_STATS | TAKES_TIMELINE, "also draw it, as one page that needs no network", FIELD(html)},
    {"--all-steps", NULL, TAKES_STATS | TAKES_CHECK,
     "take the saves in the sub-folders of a finished run, or DeepSpeed's tags", FIELD(all_steps)},
    {"--resumable", NULL, TAKES_CHECK, "also fail if a part that the trainer needs is absent", FIELD(resumable)},
    {"--rtol", "X", TAKES_DIFF, "relative tolerance, as in torch.allclose (default 0)", parse_rtol},
    {"--atol", "X", TAKES_DIFF, "absolute tolerance (default 0)", parse_atol},
    {"--help", NULL, 0, "show this", FIELD(help), .alias = "-h"},
};

static bool is_taken(const struct option_row *option, unsigned takes)
{
    return !option->takers || option->takers & takes;
}

static size_t option_count(void)
{
    return READING_OPTION_COUNT + COUNT_OF(OPTIONS);
}

/* The reading options come first, as rows that every command takes. */
static struct option_row option_at(size_t index)
{
    if (index >= READING_OPTION_COUNT)
        return OPTIONS[index - READING_OPTION_COUNT];
    const struct reading_option *reading = &READING_OPTIONS[index];
    return (struct option_row){
        .name = reading->name, .value = reading->value, .help = reading->help, .reading = reading};
}

/* Finds an option among those that a command takes. */
static bool find_option(const char *name, unsigned takes, struct option_row *option)
{
    for (size_t i = 0; i < option_count(); i++) {
        *option = option_at(i);
        if (is_taken(option, takes) && (text_is(option->name, name) || text_is(option->alias, name)))
            return true;
    }
    return false;
}

static int apply(struct invocation *call, const struct option_row *option, const char *value, struct error *err)
{
    if (!option->value != !value)
        return option->value ? fail(err, EINVAL, "%s needs a value: %s %s", option->name, option->name, option->value)
                             : fail(err, EINVAL, "%s takes no value", option->name);
    if (option->reading)
        return settings_apply(&call->settings, option->reading, value, err);
    if (option->parse)
        return option->parse(call, value, err);
    if (option->takers == TAKES_EDIT)
        vec_push(&call->edits, (struct edit_request){.option = option->name, .argument = value});
    else if (value)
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
        struct option_row option;
        if (find_option(name, TAKES_MOUNT, &option)) {
            if (apply(call, &option, strchr(word, '=') ? strchr(word, '=') + 1 : NULL, err) < 0)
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
    for (size_t i = 0; i < option_count(); i++) {
        struct option_row option = option_at(i);
        if (is_taken(&option, call->command->takes) && strlen(name) > 2)
            nearest_consider(&nearest, option.name);
    }
    if (nearest.best)
        return fail(err, EINVAL, "%s has no option %s; the nearest is %s", call->command->name, name, nearest.best);
    return fail(err, EINVAL, "%s has no option %s; see `ckptfs %s --help`", call->command->name, name,
                call->command->name);
}

/* What getopt_long needs to know of one command's options. A row may have two spellings. */
struct spellings {
    char letters[sizeof "-:" + 2 * COUNT_OF(OPTIONS) * sizeof "x::"];
    struct option *words;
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
    spellings.words = arena_alloc(&call->arena, 2 * option_count() + 1, sizeof *spellings.words);
    for (size_t i = 0; i < option_count(); i++) {
        struct option_row option = option_at(i);
        if (is_taken(&option, call->command->takes)) {
            add_spelling(&spellings, option.name, option.value);
            add_spelling(&spellings, option.alias, option.value);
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
        struct option_row option;
        if (found == UNKNOWN || !find_option(name, call->command->takes, &option))
            return unknown_option(call, is_long ? name : word, err);
        if (apply(call, &option, found == NO_VALUE ? NULL : optarg, err) < 0)
            return -1;
    }
    for (int at = optind; at <= count; at++) /* These follow "--". */
        vec_push(&call->operands, arguments[at]);
    return 0;
}

void options_describe(unsigned takes, struct buffer *out)
{
    for (size_t i = 0; i < option_count(); i++) {
        struct option_row option = option_at(i);
        if (takes ? option.takers & takes : !option.takers)
            buffer_printf(out, "  %s %-*s %s\n", option.name, 21 - (int)strlen(option.name),
                          option.value ? option.value : "", option.help);
    }
}

void invocation_free(struct invocation *call)
{
    settings_free(&call->settings);
    glob_set_free(&call->globs);
    json_decref(call->group_options);
    vec_free(&call->operands);
    vec_free(&call->edits);
    vec_free(&call->mount.fuse);
    arena_free(&call->arena);
}
