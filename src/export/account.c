/* The one place that decides what an export says of the things that it does not carry. */
#include <stdarg.h>
#include <stdio.h>

#include "base/checked.h"
#include "codec/pickle_json.h"
#include "convert/report.h"
#include "export/exporter.h"
#include "model/masters.h"

enum { LONGEST_NOTE = 1024 };

#define FORMAT_INTO(text, format)                    \
    do {                                             \
        va_list args;                                \
        va_start(args, format);                      \
        vsnprintf(text, sizeof(text), format, args); \
        va_end(args);                                \
    } while (0)

void export_note(struct export *export, const char *format, ...)
{
    char text[LONGEST_NOTE];
    FORMAT_INTO(text, format);
    vec_push(&export->notes, arena_strdup(&export->arena, text));
}

void export_refuse(struct export *export, const char *format, ...)
{
    char text[LONGEST_NOTE];
    FORMAT_INTO(text, format);
    if (!export->refusal)
        export->refusal = arena_strdup(&export->arena, text);
}

void export_refuse_inexact(struct export *export, const char *format, ...)
{
    char text[LONGEST_NOTE];
    FORMAT_INTO(text, format);
    if (export->options->inexact)
        export_note(export, "is inexact: %s", text);
    else
        export_refuse(export, "%s; --inexact exports it all the same", text);
}

void export_carry(struct export *export, const struct entry *entry)
{
    map_put(&export->accounted, entry->root_path, entry);
}

void export_leave_out(struct export *export, const struct entry *entry, const char *format, ...)
{
    char text[LONGEST_NOTE];
    FORMAT_INTO(text, format);
    export_carry(export, entry);
    export_note(export, "leaves out %s%s", entry->path, text);
}

struct value_check {
    struct export *export;
    enum unpickler unpickler;
    const char *obstacle;
};

static void check_reference(void *context, const char *path)
{
    struct value_check *check = context;
    const struct entry *entry = referent_of(check->export->model, path);
    if (!check->obstacle && !entry)
        check->obstacle = "a tensor that the view leaves out";
    else if (!check->obstacle && !entry->tensor)
        check->obstacle = value_obstacle(entry->value, check->unpickler);
}

static void carry_reference(void *export, const char *path)
{
    export_carry(export, referent_of(((struct export *)export)->model, path));
}

bool export_carry_value(struct export *export, struct value value, enum unpickler unpickler, const char *owner,
                        struct value key)
{
    struct value_check check = {.export = export, .unpickler = unpickler, .obstacle = value_obstacle(value, unpickler)};
    if (!check.obstacle && value_is_set(key))
        check.obstacle = value_obstacle(key, unpickler);
    value_each_reference(value, check_reference, &check);
    if (!check.obstacle) {
        value_each_reference(value, carry_reference, export);
        return true;
    }
    if (export->unwritable.count++ == 0) {
        struct buffer name = {0};
        value_key_text(&name, key);
        export->unwritable.first =
            arena_format(&export->arena, "`%s` of %s (%s)", buffer_text(&name), owner, check.obstacle);
        buffer_free(&name);
    }
    return false;
}

static void count(struct tally *tally, const char *path)
{
    if (tally->count++ == 0)
        tally->first = path;
}

/* What is neither carried nor spoken for yet. */
struct remainder {
    struct tally tensors, missing, half_saved, unnamed, extras, topics[TOPIC_COUNT];
    strings others;            /* the names at the top of extra/ under which something without a topic is left */
    struct map partly_carried; /* a pytree's folders under extra/ of which something is carried */
};

/* A pytree has all its extras in one folder, so there the name goes as deep as something beside it is carried. */
static void add_other(struct export *export, struct remainder *remainder, const char *path)
{
    strings *others = &remainder->others;
    const char *rest = text_after(path, "extra/"), *name;
    size_t length = 0;
    do {
        length += (length > 0) + strcspn(rest + length + (length > 0), "/");
        name = arena_strndup(&export->arena, rest, length);
    } while (rest[length] && map_get(&remainder->partly_carried, name));
    if (!others->count || !text_is(others->at[others->count - 1], name))
        vec_push(others, name);
}

static void find_partly_carried(struct export *export, const entry_list *entries, struct map *folders)
{
    vec_each (entry, entries) {
        const char *rest = text_after((*entry)->path, "extra/");
        if (!rest || !map_get(&export->accounted, (*entry)->root_path))
            continue;
        for (const char *slash = rest; (slash = strchr(slash, '/')); slash++)
            map_put(folders, arena_strndup(&export->arena, rest, (size_t)(slash - rest)), *entry);
    }
}

static void find_remainder(struct export *export, struct remainder *remainder)
{
    static const unsigned needs[] = {
        [ROLE_MODEL] = HOLDS_WEIGHTS, [ROLE_STATE] = HOLDS_OPTIMIZER, [ROLE_EXTRA] = HOLDS_ALL};
    entry_list entries = {0};
    model_entries(export->source, &entries);
    if (export->source->from->traits.is_pytree)
        find_partly_carried(export, &entries, &remainder->partly_carried);
    vec_each (each, &entries) {
        const struct entry *entry = *each;
        if ((export->holds & needs[entry->role]) != needs[entry->role])
            continue;
        if (entry->named_by == NAMED_NONE && !export->conversion)
            count(&remainder->unnamed, entry->path);
        if (entry->origin == ORIGIN_MISSING)
            count(&remainder->missing, entry->path);
        else if (!map_get(&export->accounted, entry->root_path))
            count(entry->role == ROLE_EXTRA ? &remainder->extras : &remainder->tensors, entry->path);
        if (export->conversion && entry->role == ROLE_EXTRA && !entry->topic &&
            !map_get(&export->accounted, entry->root_path))
            add_other(export, remainder, entry->path);
        if (entry->topic && !map_get(&export->accounted, entry->root_path))
            count(&remainder->topics[entry->topic], entry->path);
    }
    vec_free(&entries);
    map_free(&remainder->partly_carried);
    model_each_param (param, export->source)
        if (param->lost_state && param->state_count && export->holds & HOLDS_OPTIMIZER)
            count(&remainder->half_saved, param->fqn);
}

static void note_extras(struct export *export, const struct remainder *remainder)
{
    static const char *const names[TOPIC_COUNT] = {[TOPIC_SCHEDULER] = "the scheduler",
                                                   [TOPIC_RNG] = "the random number generators",
                                                   [TOPIC_DATA_POSITION] = "the position in the data",
                                                   [TOPIC_LOSS_SCALE] = "the loss scale"};
    struct buffer text = {0};
    for (int topic = TOPIC_OTHER + 1; topic < TOPIC_COUNT; topic++)
        if (remainder->topics[topic].count)
            buffer_printf(&text, "%s%s (%s)", text.length ? ", " : "", names[topic], remainder->topics[topic].first);
    if (export->conversion &&
        remainder->extras.count) { /* This is the last word that its user gets, so it names all. */
        buffer_puts(&text, text.length && remainder->others.count ? ", " : "");
        list_some(&text, &remainder->others);
        export_note(export, "does not carry: %s", buffer_text(&text));
    } else if (text.length)
        export_note(export,
                    "does not carry the %zu items under extra/, among them what a resumed run needs to go on "
                    "unchanged: %s",
                    remainder->extras.count, buffer_text(&text));
    else if (remainder->extras.count)
        export_note(export, "does not carry the %zu items under extra/, such as %s", remainder->extras.count,
                    remainder->extras.first);
    buffer_free(&text);
}

/* A user who has filtered the view has said what is wanted, so then nothing is refused for being lost. */
static void refuse_if_lost(struct export *export)
{
    const struct provenance *from = export->source->from;
    unsigned lost = (from->traits.lost_weights ? HOLDS_WEIGHTS : 0) | (from->traits.lost_states ? HOLDS_OPTIMIZER : 0);
    if (!(lost & export->holds) || export->source->is_filtered)
        return;
    export->refusal = NULL; /* This is the likeliest cause of whatever else the plan has refused. */
    export_refuse(export,
                  "it would lack tensors that are lost or could not be put together (%s). A view with only= or skip= "
                  "exports what is left",
                  problems_first(from->problems, &export->arena));
}

static void account_for_masters(struct export *export)
{
    const struct model *model = export->source;
    struct error stale;

    if (export->kind->masters == MASTERS_AS_WEIGHTS && masters_check_sample(model, &stale) < 0)
        export_refuse_inexact(export, "%s", stale.text);
    if (export->kind->masters == MASTERS_AS_STATES && model->master_count && !export->has_source_layout)
        export_note(export,
                    "carries %zu masters as the state `fp32`. A plain torch optimizer keeps such a state and never "
                    "updates it; for one, export from the view weights=master,skip=optim*fp32",
                    model->master_count);
}

struct attached {
    const struct export *export;
    struct tally left_out;
};

static void count_if_left_out(void *context, const char *path)
{
    struct attached *attached = context;
    const struct entry *entry = referent_of(attached->export->source, path);
    if (entry && entry->role == ROLE_EXTRA && !map_get(&attached->export->accounted, entry->root_path))
        count(&attached->left_out, entry->path);
}

/* Some of what belongs to a parameter is no tensor, and so lies under extra/. */
static void account_for_attached(struct export *export)
{
    struct attached attached = {.export = export};

    unsigned holds = export->holds;
    model_each_param (param, export->source) {
        if (holds == HOLDS_WEIGHTS)
            value_each_reference(param_details(param)->extra_state, count_if_left_out, &attached);
        if (holds == HOLDS_OPTIMIZER && param->state_count)
            value_each_reference(param_details(param)->nested_states, count_if_left_out, &attached);
    }
    if (attached.left_out.count && !export->unwritable.count)
        export_note(export, "does not carry %zu values that belong to a module or a parameter, such as %s",
                    attached.left_out.count, attached.left_out.first);
}

/* Only optimizer.pt makes a tensor subclass again. The other exports have its parts, or nothing of it. */
static void note_not_dense(struct export *export)
{
    const struct traits *traits = &export->source->from->traits;
    const char *first = export->holds & HOLDS_WEIGHTS ? traits->not_dense_weight : NULL;
    if (!first && export->holds & HOLDS_OPTIMIZER && export->kind->plan != plan_optimizer)
        first = traits->not_dense_state;
    if (export->conversion && !export->options->target) /* The template shows their form. */
        return;
    if (first && export->kind->forgives_lacks && !export->source->is_filtered)
        export_refuse_inexact(export, "%s is not a dense tensor, so the loader of export/%s would start it afresh",
                              first, export->kind->name);
    else if (first)
        export_note(export, "has only the parts, if anything, of what was not saved as a dense tensor, such as %s",
                    first);
}

/* The optimizer's states belong to the weights that it has trained, and not to their average. */
static void refuse_if_averaged(struct export *export)
{
    const struct model *model = export->source;
    const struct model *like = export->conversion ? export->options->like : NULL;
    if (model->from->traits.trained_key && !(like && like->from->traits.trained_key) && export->holds == HOLDS_ALL &&
        model->weight_count && model->state_count)
        export_refuse_inexact(export,
                              "it would pair the optimizer with an average of the weights; --model-key %s takes those "
                              "that were trained",
                              model->from->traits.trained_key);
}

void export_account(struct export *export)
{
    struct remainder remainder = {0};
    find_remainder(export, &remainder);
    refuse_if_averaged(export);
    refuse_if_lost(export);
    account_for_masters(export);
    account_for_attached(export);
    if (export->unwritable.count)
        export_note(export,
                    "cannot give %zu values the form that they were saved in, such as %s, since they hold Python "
                    "objects or tensors that the view leaves out; a loader may refuse or misread them",
                    export->unwritable.count, export->unwritable.first);
    if (remainder.tensors.count)
        export_note(export, "leaves out %zu tensors that have no place in it, such as %s", remainder.tensors.count,
                    remainder.tensors.first);
    note_not_dense(export);
    note_extras(export, &remainder);
    vec_free(&remainder.others);
    if (remainder.missing.count)
        export_note(export, "lacks %zu missing states, such as %s; `ckptfs prime` makes them", remainder.missing.count,
                    remainder.missing.first);
    if (remainder.half_saved.count)
        export_note(export,
                    "lacks states that are lost from %zu parameters, such as %s of %s; `ckptfs check` lists them",
                    remainder.half_saved.count, model_param(export->source, remainder.half_saved.first)->lost_state,
                    remainder.half_saved.first);
    if (remainder.unnamed.count)
        export_note(export, "has %zu states without a parameter's name, such as %s; name them with --names",
                    remainder.unnamed.count, remainder.unnamed.first);
}
