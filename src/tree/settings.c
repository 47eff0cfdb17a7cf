#include "tree/settings.h"

#include <stddef.h>

#include "base/checked.h"
#include "model/groups.h"
#include "store/disk.h"

static const char *resolved(struct settings *settings, const char *path)
{
    char *whole = path_resolve(path);
    const char *kept = arena_strdup(&settings->arena, whole);
    free(whole);
    return kept;
}

static char *read_file(struct settings *settings, const char *path, struct error *err)
{
    struct buffer text = {0};
    char *kept = disk_read_text(path, &text, err) < 0 ? NULL : arena_strdup(&settings->arena, buffer_text(&text));
    buffer_free(&text);
    return kept;
}

static int parse_state(struct settings *settings, const char *value, struct error *err)
{
    settings->state = resolved(settings, value);
    return *value ? 0 : fail(err, EINVAL, "--state needs a folder");
}

static int parse_names(struct settings *settings, const char *value, struct error *err)
{
    char *text = read_file(settings, value, err);
    settings->naming.names_file = value;
    settings->naming.names.count = 0;
    if (text)
        text_lines(text, &settings->naming.names);
    return text ? 0 : fail_in(err, "--names");
}

static int parse_view(struct settings *settings, const char *value, struct error *err)
{
    const char *file = strchr(value, '=');
    if (!file || file == value || memchr(value, '/', (size_t)(file - value)))
        return fail(err, EINVAL, "--view %s: must be NAME=FILE", value);
    struct named_view view = {
        arena_strndup(&settings->arena, value + (*value == '@'), (size_t)(file - value) - (*value == '@')),
        read_file(settings, file + 1, err)};
    struct spec spec = {0};
    int rc = !view.text                                      ? fail_in(err, "--view")
             : spec_parse(&spec, view.text, "\r\n", err) < 0 ? fail_in(err, "%s", file + 1)
                                                             : 0;
    spec_free(&spec);
    vec_each (other, &settings->views)
        if (text_is(other->name, view.name))
            rc = fail(err, EINVAL, "--view: the name %s is given twice", view.name);
    vec_push(&settings->views, view);
    return rc;
}

static int parse_map(struct settings *settings, const char *value, struct error *err)
{
    struct embedded file = {.name = value, .text = read_file(settings, value, err)};
    if (!file.text)
        return fail_in(err, "--map");
    if (arch_check_map(&file, err) < 0)
        return -1;
    vec_push(&settings->exports.arch.maps, file);
    return 0;
}

static int parse_form(struct settings *settings, const char *value, struct error *err)
{
    settings->form = form_of_name(arena_format(&settings->arena, ".%s", value));
    return settings->form < FORM_COUNT ? 0 : fail(err, EINVAL, "--form %s: must be npy, bin, safetensors or pt", value);
}

static int parse_assets(struct settings *settings, const char *value, struct error *err)
{
    struct stat status;
    settings->naming.assets = settings->exports.hf_assets = settings->exports.arch.assets = resolved(settings, value);
    return stat(value, &status) == 0 && S_ISDIR(status.st_mode)
               ? 0
               : fail(err, ENOTDIR, "--hf-assets %s: is not a folder", value);
}

static int parse_optimizer(struct settings *settings, const char *value, struct error *err)
{
    return (settings->overlay.chosen = optimizer_named(value, err)) ? 0 : -1;
}

static int parse_deepspeed(struct settings *settings, const char *value, struct error *err)
{
    const char *release = arena_strndup(&settings->arena, value, strspn(value, "0123456789."));
    int64_t numbers[3];
    if (!text_scan(release, "#.#.#", numbers) && !text_scan(release, "#.#.#.", numbers))
        return fail(err, EINVAL, "--deepspeed %s: must be a release, such as 0.20.4", value);
    settings->exports.deepspeed_joins_stages = text_compare_natural(release, "0.20.4") >= 0;
    return 0;
}

static int parse_threads(struct settings *settings, const char *value, struct error *err)
{
    (void)settings;
    int64_t count;
    if (!text_to_count(value, &count) || count < 1)
        return fail(err, EINVAL, "--threads %s: must be a count, from 1 up", value);
    threads_set_count((size_t)count);
    return 0;
}

static int parse_no_readahead(struct settings *settings, const char *value, struct error *err)
{
    (void)settings, (void)value, (void)err;
    storage_forbid_overlap();
    return 0;
}

#define FIELD(name) .field = offsetof(struct settings, name)

const struct reading_option READING_OPTIONS[] = {
    {"--state", "DIR", "keep the index and the overlay here", parse_state},
    {"--names", "FILE", "the optimizer's parameters, one name a line in id order", parse_names},
    {"--names-from", "CKPT", "take those names from the groups of another checkpoint of the model", FIELD(names_from)},
    {"--no-infer", NULL, "never name the optimizer's ids from the model's order or config.json",
     FIELD(naming.no_infer)},
    {"--model-key", "KEY", "the container that holds the model", FIELD(naming.model_key)},
    {"--optim-key", "KEY", "the container that holds the optimizer", FIELD(naming.optim_key)},
    {"--optimizer", "NAME", "the optimizer, where the checkpoint does not show it", parse_optimizer},
    {"--no-overlay", NULL, "read the checkpoint as saved, without what was primed or written", FIELD(overlay.ignored)},
    {"--form", "FORM", "list tensors as npy (default), bin, safetensors or pt", parse_form},
    {"--view", "NAME=FILE", "make views/@NAME from a file with one term a line", parse_view},
    {"--like", "CKPT", "the new job's checkpoint, whose layout export/resume and export/dcp take", FIELD(like)},
    {"--hf-assets", "DIR", "the folder of the model's config.json and tokenizer", parse_assets},
    {"--map", "FILE", "a mapping of your own, for arch= and convert", parse_map},
    {"--deepspeed", "VERSION", "the release that is to load export/universal (default: 0.20.3)", parse_deepspeed},
    {"--threads", "N", "threads to use (default: every core)", parse_threads},
    {"--no-readahead", NULL, "one read at a time, even on slow storage", parse_no_readahead},
};
const size_t READING_OPTION_COUNT = COUNT_OF(READING_OPTIONS);

int settings_apply(struct settings *settings, const struct reading_option *option, const char *value, struct error *err)
{
    value = value ? arena_strdup(&settings->arena, value) : NULL;
    if (option->parse)
        return option->parse(settings, value, err);
    if (value)
        memcpy((char *)settings + option->field, &value, sizeof value);
    else
        *(bool *)((char *)settings + option->field) = true;
    return 0;
}

/* Opens a checkpoint that an option names. Of the options for naming, only the assets apply to it. */
static struct index *open_other(struct settings *settings, const char *option, const char *path, struct error *err)
{
    struct naming_options *options = arena_new(&settings->arena, struct naming_options);
    struct location location = {0};
    options->assets = settings->naming.assets;
    path = run_follow_latest(path, &settings->arena, err);
    int rc = path ? location_find(&location, path, err) : -1;
    if (rc == 0 && location.is_run)
        rc = fail(err, EINVAL, "%s: holds several checkpoints; name one of them", path);
    struct index *index = rc == 0 ? index_open(&location, settings->state, options, err) : NULL;
    location_free(&location);
    if (!index)
        error_prefix(err, "%s", option);
    return index;
}

static int open_like(struct settings *settings, struct error *err)
{
    if (!settings->like || settings->like_index)
        return 0;
    settings->like_index = open_other(settings, "--like", settings->like, err);
    settings->exports.like = settings->exports.arch.like =
        settings->like_index ? index_model(settings->like_index) : NULL;
    return settings->like_index ? 0 : -1;
}

static int take_names(struct settings *settings, const struct model *other, struct error *err)
{
    struct naming_options *naming = &settings->naming;
    const struct traits *traits = &other->from->traits;
    if (!traits->order_known || traits->named_by == NAMED_NONE)
        return fail(err, EINVAL,
                    "--names-from %s: its groups do not name their parameters in the order of one optimizer; give "
                    "another checkpoint, or --names",
                    settings->names_from);
    struct members members;
    members_find(other, &members);
    for (size_t g = 0; g < other->groups.count; g++) {
        for (size_t i = 0; i < members_count(&members, g); i++)
            vec_push(&naming->names, arena_strdup(&settings->arena, members_at(&members, g, i)->fqn));
        if (members_count(&members, g))
            vec_push(&naming->group_sizes, members_count(&members, g));
    }
    members_free(&members);
    naming->names_file = arena_format(&settings->arena, "--names-from %s", settings->names_from);
    settings->names_from = NULL; /* A command may open a second tree. */
    return 0;
}

static int open_names_from(struct settings *settings, struct error *err)
{
    if (!settings->names_from)
        return 0;
    if (settings->naming.names_file)
        return fail(err, EINVAL, "give either --names or --names-from");
    struct index *index = open_other(settings, "--names-from", settings->names_from, err);
    int rc = index ? take_names(settings, index_model(index), err) : -1;
    index_free(index);
    return rc;
}

int settings_complete(struct settings *settings, struct error *err)
{
    settings->exports.inexact = settings->exports.arch.inexact = settings->overlay.inexact;
    return open_like(settings, err) < 0 ? -1 : open_names_from(settings, err);
}

void settings_free(struct settings *settings)
{
    index_free(settings->like_index);
    vec_free(&settings->naming.names);
    vec_free(&settings->naming.group_sizes);
    vec_free(&settings->views);
    vec_free(&settings->exports.arch.maps);
    arena_free(&settings->arena);
}
