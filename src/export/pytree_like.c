/* Orbax restores only into the very tree that was saved, with its empty states and the types of its keys. So the new
 * checkpoint gets each leaf of the template's `_METADATA`, and an array for it by the saved key of a fitted entry. */
#include "base/checked.h"
#include "codec/pickle_json.h"
#include "convert/carry.h"
#include "export/pytree.h"
#include "format/orbax/orbax.h"
#include "model/optax.h"
#include "model/steps.h"
#include "tensor/cast.h"
#include "tensor/derive.h"

/* These describe the template's own chunks and devices. */
static const char *const LEFT_OUT[] = {ORBAX_TREE, OCDBT_MANIFEST, "_sharding", NULL};

struct tree_mirror {
    struct export *export;
    struct report *report;
    const struct fit *fit;
    struct carrier carrier;
    struct fileset folder;
    struct map fitted, own; /* the entries of the fitted model and of the template, by their saved keys */
    bool is_fresh;          /* The source has no optimizer. */
};

static void index_entries(struct tree_mirror *mirror, const struct model *model, struct map *by_key)
{
    entry_list entries = {0};
    model_entries(model, &entries);
    vec_each (each, &entries) {
        const struct entry *entry = *each, *first = map_get(by_key, entry->saved_key);
        double ours, theirs;
        if (!entry->tensor || !*entry->saved_key)
            continue;
        /* A count is the `step` of many parameters, and they come before the extras. */
        if (!first)
            map_put(by_key, entry->saved_key, entry);
        else if (entry->role == ROLE_STATE && entry_number(first, &ours) && entry_number(entry, &theirs) &&
                 ours != theirs)
            report_inexact(mirror->report, "%s is %.17g and %s is %.17g, but optax keeps one count for both",
                           first->path, ours, entry->path, theirs);
        if (entry->role == ROLE_STATE && text_is(entry->state, "step"))
            report_written(mirror->report, entry->path);
    }
    vec_free(&entries);
}

static struct tensor *filled(struct tree_mirror *mirror, const struct entry *own, double number)
{
    uint8_t element[MAX_ELEMENT_BYTES] = {0};
    if (number < 0 || !cast_from_double(element, own->tensor->dtype, number))
        report_refusal(mirror->report, "nothing in the source gives a count for %s", own->path);
    return tensor_constant(&mirror->export->arena, own->tensor->dtype, &own->tensor->shape, element);
}

/* The sub-folder of a source that has its tree in one, as its first step under extra/. */
static struct cursor source_tree(struct tree_mirror *mirror)
{
    const struct model *source = mirror->fit->source;
    struct cursor extras = cursor_at_extras(source);
    for (size_t i = 0; source->from->traits.is_pytree && i < source->extras.count; i++) {
        const struct entry *extra = model_extra_at(source, (int64_t)i);
        const char *key = extra && extra->tensor ? extra->saved_key : "";
        if (strchr(key, '/'))
            return cursor_child(extras, arena_strndup(&mirror->export->arena, key, strcspn(key, "/")));
    }
    return extras;
}

/* Two jobs may keep the same tree in sub-folders of different names, or in none. */
static struct site site_of_extra(struct tree_mirror *mirror, const char *folder, const struct entry *own)
{
    struct cursor at = cursor_at_extras(mirror->fit->template);
    struct site site = site_of_file(&mirror->carrier, "", NONE, at);
    char *rest = arena_strdup(&mirror->export->arena, text_after(own->path, "extra/"));
    if (!*folder || !cursor_exists(cursor_child(site.source, folder))) {
        site.source = source_tree(mirror);
        if (*folder && strchr(rest, '/'))
            at = cursor_child(at, strsep(&rest, "/"));
    }
    for (const char *name; (name = strsep(&rest, "/"));) {
        at = cursor_child(at, name);
        site = site_below(&mirror->carrier, &site, name, at);
    }
    return site;
}

static struct tensor *values_for(struct tree_mirror *mirror, const char *folder, const char *key)
{
    const struct entry *fitted = map_get(&mirror->fitted, key), *own = map_get(&mirror->own, key);
    double count;
    if (!own || (text_is(text_last(own->path, '/'), "codes") && !strstr(key, "codes")) ||
        mirror->fit->template->from->traits.not_dense_weight || mirror->fit->template->from->traits.not_dense_state) {
        report_refusal(mirror->report,
                       "the template has an array that cannot be rewritten, such as one of 4-bit numbers");
        return NULL;
    }
    if (own->role == ROLE_STATE && text_is(own->state, "step")) { /* The count itself is among the saved extras. */
        for (size_t i = 0; own->role == ROLE_STATE && i < mirror->fit->template->extras.count; i++)
            if (text_is(model_extra_at(mirror->fit->template, (int64_t)i)->saved_key, key))
                own = model_extra_at(mirror->fit->template, (int64_t)i);
        return filled(mirror, own, fitted && fitted->role == ROLE_STATE && entry_number(fitted, &count) ? count : 0);
    }
    if (fitted && own->role != ROLE_EXTRA) {
        report_written(mirror->report, fitted->path);
        return fitted->tensor;
    }
    if (own->role != ROLE_EXTRA) {
        if (!optax_field(own->state))
            report_refusal(mirror->report, "the source has nothing for %s, and its first value is not known",
                           own->path);
        else if (!mirror->is_fresh)
            report_inexact(mirror->report, "the source does not train %s, and the template does", own->fqn);
        return filled(mirror, own, 0);
    }
    struct site site = site_of_extra(mirror, folder, own);
    if (optax_is_count(own) && !cursor_exists(site.source) && strstr(own->path, "/opt_state/"))
        return filled(mirror, own, mirror->is_fresh ? 0 : mirror->fit->step);
    return carry_tensor(&mirror->carrier, &site, own->tensor);
}

static const char *array_path(struct tree_mirror *mirror, const char *folder, struct value keys)
{
    struct buffer name = {0};
    for (size_t i = 0; i < value_length(keys); i++) {
        buffer_fill(&name, '.', i > 0);
        value_key_text(&name, value_get(value_at(keys, i), "key"));
    }
    const char *path = arena_format(&mirror->export->arena, "%s%s%s", folder, *folder ? "/" : "", buffer_text(&name));
    buffer_free(&name);
    return path;
}

static void mirror_tree(struct tree_mirror *mirror, const char *folder, struct file *file)
{
    struct export *export = mirror->export;
    struct error err;
    struct pickle *json = orbax_parse_json(file, &err);
    struct value own = value_get(pickle_root(json), "tree_metadata"), leaves = value_new_dict(export->values, NULL, 0);
    if (!json)
        report_refusal(mirror->report, "the template cannot be read: %s", err.text);
    for (size_t i = 0; i < value_length(own) && !mirror->report->refusal; i++) {
        struct value keys = value_get(value_at(own, i), "key_metadata"),
                     about = value_get(value_at(own, i), "value_metadata");
        const char *type = value_string(value_get(about, "value_type")), *path = array_path(mirror, folder, keys);
        bool is_array = map_get(&mirror->own, path);
        if (!type || (is_array && value_is_true(value_get(about, "skip_deserialize"))))
            report_refusal(mirror->report, "the template keeps %s in its msgpack file, which cannot be rewritten",
                           path);
        struct tensor *values = is_array ? values_for(mirror, folder, path) : NULL;
        if (values)
            pytree_add_array(export, path, values);
        if (type) /* A jax.Array could not be restored without the devices of a sharding. */
            pytree_add_leaf(export, leaves, value_key(own, i), keys, text_is(type, "jax.Array") ? "np.ndarray" : type);
    }
    pytree_add_metadata(export, file->name, leaves, value_get(pickle_root(json), "custom_metadata"));
    pickle_free(json);
}

static void copy_file(struct tree_mirror *mirror, const char *root, const char *path)
{
    struct file *file = export_open(mirror->export, root, path);
    struct error err;
    if (file_check(file, &err) < 0)
        report_refusal(mirror->report, "%s/%s", root, err.text);
    export_add_copy(mirror->export, arena_format(&mirror->export->arena, "resume/%s", path), file, false);
}

static void copy_files(struct tree_mirror *mirror, const char *root, const struct listing *listing)
{
    vec_each (name, &listing->files)
        if (!text_matches_any(*name, LEFT_OUT))
            copy_file(mirror, root, fileset_join(&mirror->folder, listing->folder, *name));
}

/* Such a folder has the position in the data, or the like. Only the source's own can be right for its run. */
static void mirror_other_folder(struct tree_mirror *mirror, const char *name)
{
    const struct model *source = mirror->fit->source;
    struct fileset of_source;
    fileset_init(&of_source, source->from->files->root);
    const struct listing *listing = fileset_list(&of_source, name);
    if (source->from->traits.is_pytree && listing->files.count && !orbax_has_pytree(listing, &of_source)) {
        copy_files(mirror, of_source.root, listing);
        for (size_t i = 0; i < source->extras.count; i++) {
            const struct entry *extra = model_extra_at(source, (int64_t)i);
            if (extra && glob_matches(arena_format(&of_source.arena, "extra/%s", name), extra->path))
                report_taken(mirror->report, extra);
        }
    } else {
        listing = fileset_list(&mirror->folder, name);
        copy_files(mirror, mirror->folder.root, listing);
        report_from_template(mirror->report, name);
    }
    if (listing->folders.count)
        report_note(mirror->report, "leaves out the folders within %s/", name);
    fileset_free(&of_source);
}

static bool mirror_pytree(struct tree_mirror *mirror, const char *folder)
{
    const struct listing *listing = fileset_list(&mirror->folder, folder);
    if (!orbax_has_pytree(listing, &mirror->folder))
        return false;
    struct file *file =
        map_get(&mirror->fit->template->from->files->files_by_name, fileset_join(&mirror->folder, folder, ORBAX_TREE));
    if (file)
        mirror_tree(mirror, folder, file);
    else
        report_refusal(mirror->report,
                       "the template has no %s that describes its whole tree; save it with a newer Orbax", ORBAX_TREE);
    copy_files(mirror, mirror->folder.root, listing);
    /* This says which arrays are the keys of random number generators. */
    copy_files(mirror, mirror->folder.root,
               fileset_list(&mirror->folder, fileset_join(&mirror->folder, folder, "array_metadatas")));
    if (listing_find(listing, ORBAX_STRINGS))
        report_from_template(mirror->report, "the strings in its tree");
    return true;
}

static void check_all_trained(struct tree_mirror *mirror)
{
    model_each_param (param, mirror->fit->source)
        for (size_t i = 0; i < param->state_count; i++)
            if (!map_get(&mirror->report->taken, param->states[i]->root_path) && mirror->fit->template->state_count) {
                report_inexact(mirror->report, "the source trains %s, and the template does not", param->fqn);
                return;
            }
}

/* These lie in Orbax's own files, which are the template's. A sub-folder of such a name is reported as any other. */
static void note_metadata(struct tree_mirror *mirror)
{
    static const char *const names[] = {"custom_metadata", "metrics"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (model_find(mirror->fit->template, arena_format(&mirror->folder.arena, "extra/%s", names[i])) &&
            !fileset_list(&mirror->folder, names[i])->files.count)
            report_note(mirror->report, "has the template's %s", names[i]);
}

void mirror_pytrees(struct export *export)
{
    struct conversion *conversion = export->conversion;
    const struct fit *fit = &conversion->fit;
    struct tree_mirror mirror = {
        .export = export,
        .report = &conversion->report,
        .fit = fit,
        .carrier = {.fit = fit, .report = &conversion->report, .heap = export->values, .arena = &export->arena},
        .is_fresh = !model_has_optimizer(fit->source)};
    fileset_init(&mirror.folder, fit->template->from->files->root);
    index_entries(&mirror, fit->model, &mirror.fitted);
    index_entries(&mirror, fit->template, &mirror.own);
    if (!mirror_pytree(&mirror, "")) {
        const struct listing *top = fileset_list(&mirror.folder, "");
        copy_files(&mirror, mirror.folder.root, top);
        vec_each (name, &top->folders)
            if (**name != '.' && !mirror_pytree(&mirror, *name))
                mirror_other_folder(&mirror, *name);
    }
    note_metadata(&mirror);
    check_all_trained(&mirror);
    if (fit->template->state_count)
        pytree_note_options(export);
    map_free(&mirror.fitted);
    map_free(&mirror.own);
    fileset_free(&mirror.folder);
}
