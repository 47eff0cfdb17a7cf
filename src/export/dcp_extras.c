/* Finds what a DCP export has under a key of the template that is no weight, state or group. */
#include "codec/pickle_json.h"
#include "export/dcp.h"
#include "export/resume.h"

static struct site site_of_key(struct rewriter *rewriter, const struct flat_key *known)
{
    struct carrier *carrier = &rewriter->carrier;
    struct cursor own = cursor_at_extras(carrier->fit->template);
    bool has_label = *known->folder && cursor_exists(cursor_child(own, known->folder));
    own = has_label ? cursor_child(own, known->folder) : own;
    struct site site = site_of_file(carrier, has_label ? known->folder : "", known->rank, (struct cursor){0});
    size_t count = value_length(known->steps);
    for (size_t i = 0; i == 0 || i < count; i++) {
        const char *step = count ? key_text(carrier->arena, value_at(known->steps, i)) : known->key;
        own = cursor_child(own, step);
        site = site_below(carrier, &site, step, own);
    }
    return site;
}

static void take_all(struct report *report, struct cursor cursor)
{
    report_taken(report, cursor.entry);
    for (const struct path_node *child = cursor.folder ? cursor.folder->first : NULL; child; child = child->next)
        take_all(report,
                 (struct cursor){.model = cursor.model, .folder = child->thing ? NULL : child, .entry = child->thing});
}

/* A Python object, such as a data loader's state, may hold what cannot be built again. Its bytes can be copied. */
static const struct packed *source_item(struct rewriter *rewriter, const struct flat_key *known,
                                        const struct site *site)
{
    struct cursor source = cursor_exists(site->source_of_rank) ? site->source_of_rank : site->source;
    bool is_object = source.folder
                         ? cursor_exists(cursor_child(source, "$class"))
                         : source.entry && !source.entry->tensor && value_obstacle(source.value, UNPICKLER_FREE);
    const struct flat_key *found = NULL;
    vec_each (key, provenance_keys(rewriter->carrier.fit->source->from))
        if (is_object && site->kind == SITE_RUN && key->bytes.window.file && text_is(key->key, known->key) &&
            (key->rank == NONE || key->rank == known->rank))
            found = key;
    if (found)
        take_all(rewriter->carrier.report, source);
    return found ? &found->bytes : NULL;
}

bool dcp_carry_key(struct export *export, const struct fit *fit, struct report *report, const struct flat_key *known,
                   struct out_key *key)
{
    struct rewriter *rewriter = export_rewriter(export, fit, report);
    const struct entry *own = known->path ? model_find(fit->template, known->path) : NULL;
    struct site site = site_of_key(rewriter, known);
    size_t changes = report->changes;
    if (!known->bytes.window.file) {
        struct entry *entry = own && own->tensor ? arena_copy(&export->arena, own, sizeof *own) : NULL;
        if (entry)
            entry->tensor = carry_tensor(&rewriter->carrier, &site, own->tensor);
        return (key->entry = entry) != NULL;
    }
    if ((key->bytes = source_item(rewriter, known, &site)))
        return true;
    struct torchsave save;
    struct error err;
    if (torchsave_open(&save, known->bytes, false, &err) == 0) {
        rewriter->save = &save;
        key->value = rewrite_at(rewriter, &site, save.root, (int)value_length(known->steps));
        rewriter->save = NULL;
    } else {
        report_refusal(report, "the template's %s cannot be read: %s", known->key, err.text);
    }
    torchsave_close(&save);
    const char *obstacle = changes == report->changes ? NULL : value_obstacle(key->value, UNPICKLER_FREE);
    if (obstacle)
        report_refusal(report, "the template's %s holds what cannot be written again: %s", known->key, obstacle);
    if (changes == report->changes || obstacle)
        key->bytes = &known->bytes;
    key->rewriter = rewriter;
    return true;
}
