/* Goes through the template's files, and decides for each whether the new checkpoint gets it rewritten, the source's
 * file of the same name, or the template's own. */
#include "base/checked.h"
#include "export/resume.h"
#include "export/safetensors.h"
#include "format/filename.h"
#include "model/architecture.h"
#include "store/disk.h"

static const char POINTER[] = "latest";
static const char *const OF_DCP[] = {"*.distcp", ".metadata", "__*.metadata", NULL};
static const char *const OF_SAVE_PRETRAINED[] = {"model.safetensors*", "model-*.safetensors", NULL};

struct mirror {
    struct export *export;
    struct report *report;
    const struct fit *fit;
    const struct fileset *read;      /* the template's files, as far as they were read */
    struct fileset folder;           /* the same folder, to list all of it */
    const char *tag;                 /* the new name of that folder, if a pointer file above it names it; else NULL */
    bool replaces_weights;           /* the template's safetensors files have been replaced by one with other names */
    const struct file *filled_index; /* an empty index that has been replaced together with its shard, or NULL */
};

/* Whether the checkpoint is a tag, which its trainer finds through a pointer file in the folder above. */
static bool is_tag(const struct model *model)
{
    return model->from->traits.assets_in_parent && text_is(model->from->path, model->from->files->root);
}

/* A name is relative to the checkpoint's root, and starts with "../" for what lies beside a tag. */
static const char *output_name(struct mirror *mirror, const char *name)
{
    const char *outer = text_after(name, "../");
    bool is_in_tag = mirror->tag && !outer;
    return arena_format(&mirror->export->arena, "resume/%s%s%s", is_in_tag ? mirror->tag : "", is_in_tag ? "/" : "",
                        outer ? outer : name);
}

static bool has_label(const struct model *model, const char *label, struct arena *arena)
{
    struct cursor cursor = cursor_at_extras(model);
    for (char *rest = arena_strdup(arena, label), *name; (name = strsep(&rest, "/"));)
        cursor = cursor_child(cursor, name);
    return cursor_exists(cursor);
}

/* A file's extras lie under its name, less its suffix and perhaps its rank. Those of the model's own files lie at the
 * top. */
static struct mirrored describe(struct mirror *mirror, struct file *file, const char *name)
{
    struct arena *arena = &mirror->export->arena;
    struct mirrored mirrored = {.file = file, .label = "", .rank = NONE};
    struct name_number number;
    name = text_after(name, "../") ? text_after(name, "../") : name;
    const char *leaf = text_last(name, '/'),
               *whole = arena_strndup(arena, name,
                                      text_has_suffix(name, ".json") ? strlen(name) - strlen(".json")
                                                                     : filename_stem_length(name));
    const char *unnumbered = whole;
    if (filename_number(leaf, "rank_", "", &number) || filename_number(leaf, "rank", "", &number)) {
        mirrored.rank = number.value;
        unnumbered =
            arena_format(arena, "%.*s%s", (int)(leaf - name), name,
                         filename_stem_without(
                             arena, leaf, number.start - strlen("rank") - (leaf[number.start - 1] == '_'), number.end));
    }
    bool is_of_model = locations_include(&mirror->export->conversion->locations, file);
    mirrored.holds_copy =
        !is_of_model &&
        text_matches_any(leaf, (const char *const[]){"model.*", "model-*", "pytorch_model*", "adapter_model*", NULL});
    if (has_label(mirror->fit->template, unnumbered, arena))
        mirrored.label = unnumbered;
    else if (has_label(mirror->fit->template, whole, arena) || text_has_suffix(name, ".json"))
        mirrored.label = whole;
    return mirrored;
}

static void copy_template(struct mirror *mirror, struct file *file, const char *name)
{
    struct error err;
    if (file_check(file, &err) < 0)
        report_refusal(mirror->report, "the template cannot be read: %s", err.text);
    export_add_copy(mirror->export, output_name(mirror, name), file, false);
}

/* Nothing is known of what is in the file, so the source's own is the only one that can be right for its run. */
static bool copy_source(struct mirror *mirror, const char *name)
{
    const struct model *source = mirror->fit->source;
    const char *outer = text_after(name, "../"), *plain = outer ? outer : name;
    const char *there =
        is_tag(source) && (outer || !mirror->tag) ? arena_format(&mirror->export->arena, "../%s", plain) : plain;
    if (!text_is(source->from->path, source->from->files->root) || map_get(&source->from->files->files_by_name, there))
        return false;
    struct file *file = file_new(source->from->files->root, there);
    bool is_there = !file->fault;
    file_free(file);
    if (is_there)
        export_add_copy(mirror->export, output_name(mirror, name),
                        export_open(mirror->export, source->from->files->root, there), false);
    return is_there;
}

static void mirror_file(struct mirror *mirror, const char *name)
{
    struct export *export = mirror->export;
    struct file *read = map_get(&mirror->read->files_by_name, name),
                *file = read ? read : export_open(export, mirror->read->root, name);
    const char *leaf = text_last(name, '/'), *output = output_name(mirror, name);
    bool is_data =
        filename_has_data_suffix(leaf) ||
        (read && (locations_include(&export->conversion->locations, read) || mirror->read->files.count == 1));
    if ((read && text_matches_any(leaf, OF_DCP)) || (mirror->tag && text_is(text_after(name, "../"), POINTER)))
        return;
    if (read)
        vec_push(&export->side_files, read->path);
    if ((mirror->replaces_weights && text_matches_any(name, OF_SAVE_PRETRAINED)) ||
        (mirror->filled_index && (file == mirror->filled_index || text_is(leaf, FIRST_SHARD_OF_STATES))))
        return;
    struct mirrored mirrored = describe(mirror, file, name);
    bool is_job = describes_job(leaf) || describes_job(arena_strndup(&export->arena, leaf, filename_stem_length(leaf)));
    if (is_job && !locations_include(&export->conversion->locations, file)) {
        copy_template(mirror, file, name);
    } else if (!read && copy_source(mirror, name)) {
        return;
    } else if (!read && (is_data || text_matches_any(leaf, OF_DCP))) {
        report_note(mirror->report, "leaves out the template's %s, which the source has no file for", name);
    } else if (text_has_suffix(leaf, ".json")          ? !mirror_json(export, output, mirrored)
               : !read || !is_data                     ? true
               : text_has_suffix(leaf, ".safetensors") ? !mirror_safetensors(export, output, mirrored)
                                                       : !mirror_torch(export, output, mirrored)) {
        if (!read && !text_has_suffix(leaf, ".json"))
            report_from_template(mirror->report, leaf);
        copy_template(mirror, file, name);
    }
}

static bool holds_data(const struct listing *listing)
{
    vec_each (name, &listing->files)
        if (filename_has_data_suffix(*name) || text_matches_any(*name, OF_DCP))
            return true;
    return false;
}

static bool was_read_from(struct mirror *mirror, const struct listing *listing)
{
    vec_each (name, &listing->files)
        if (map_get(&mirror->read->files_by_name, fileset_join(&mirror->folder, listing->folder, *name)))
            return true;
    return false;
}

static void mirror_folder(struct mirror *mirror, const char *folder, int depth)
{
    enum { DEEPEST = 4 };
    const struct listing *listing = fileset_list(&mirror->folder, folder);
    struct error err;
    if (listing_check(listing, &err) < 0)
        report_refusal(mirror->report, "the template cannot be read: %s", err.text);
    if (depth > 0 && holds_data(listing) && !was_read_from(mirror, listing)) {
        report_note(mirror->report, "leaves out the template's %s/, which is another checkpoint; convert it by itself",
                    folder);
        return;
    }
    vec_each (name, &listing->files)
        mirror_file(mirror, arena_strdup(&mirror->export->arena, fileset_join(&mirror->folder, folder, *name)));
    vec_each (name, &listing->folders)
        if (depth < DEEPEST && **name != '.')
            mirror_folder(mirror, fileset_join(&mirror->folder, folder, *name), depth + 1);
}

/* The files beside a tag belong to it only if their pointer file names a tag, or if they were read with it. */
static void mirror_parent(struct mirror *mirror)
{
    char *path = path_parent(mirror->read->root);
    struct fileset parent;
    fileset_init(&parent, path);
    const struct listing *listing = fileset_list(&parent, "");
    vec_each (name, &listing->files) {
        const char *outer = arena_format(&mirror->export->arena, "../%s", *name);
        if (map_get(&mirror->read->files_by_name, outer) ||
            (listing_find(listing, POINTER) && (mirror->read->includes_parent || describes_job(*name))))
            mirror_file(mirror, outer);
    }
    export_add_text(mirror->export, output_name(mirror, "../latest"), mirror->tag);
    fileset_free(&parent);
    free(path);
}

static void add_weights_file(struct export *export, const named_tensors *weights)
{
    struct image *image = image_new(export, true);
    vec_each (weight, weights) {
        const char *path = path_of_weight(&export->arena, weight->name);
        struct entry entry = {
            .role = ROLE_MODEL, .path = path, .root_path = path, .tensor = weight->tensor, .tied_to = NONE};
        image_add(export, image, weight->name, arena_copy(&export->arena, &entry, sizeof entry));
    }
    image_add_file(export, image, "resume/model.safetensors", 0, image->tensors.count);
}

/* The plain Trainer saves experts one by one, but resumes with a lenient load_state_dict, which passes over all that
 * lacks its trained name. So the weights get those names, which from_pretrained takes too. */
static bool add_trained_weights(struct export *export)
{
    const struct fit *fit = &export->conversion->fit;
    const json_t *config = model_settings(fit->template, "extra/config", &export->arena);
    if (!config || !architecture_release_fuses(config) || !model_find(fit->template->saved, "extra/trainer_state"))
        return false;
    named_tensors saved = {0}, trained = {0};
    struct error ignored;
    bool differs = false;
    model_each_param (param, fit->model)
        if (param->weight)
            vec_push(&saved, (struct named_tensor){.name = param->fqn, .tensor = param->weight->tensor});
    if (architecture_to_trained(config, &saved, &export->arena, &trained, &ignored) == 0)
        vec_each (weight, &trained)
            differs |= !model_param(fit->model, weight->name) || !model_param(fit->model, weight->name)->weight;
    if (differs) {
        add_weights_file(export, &trained);
        vec_each (weight, &saved)
            report_written(&export->conversion->report, path_of_weight(&export->arena, weight->name));
        report_note(&export->conversion->report,
                    "has the experts fused as they are trained, since the Trainer resumes from no other form");
    }
    vec_free(&saved);
    vec_free(&trained);
    return differs;
}

void mirror_template(struct export *export)
{
    const struct fit *fit = &export->conversion->fit;
    struct mirror mirror = {
        .export = export, .report = &export->conversion->report, .fit = fit, .read = fit->template->from->files};
    const char *own = text_last(mirror.read->root, '/');
    int64_t unused;
    if (is_tag(fit->template))
        mirror.tag = fit->step >= 0 && text_scan(own, "global_step#", &unused)
                         ? arena_format(&export->arena, "global_step%.0f", fit->step)
                         : own;
    mirror.replaces_weights = add_trained_weights(export);
    vec_each (file, &mirror.read->files)
        if (text_has_suffix((*file)->name, ".index.json") &&
            mirror_empty_index(export, output_name(&mirror, (*file)->name), *file))
            mirror.filled_index = *file;
    fileset_init(&mirror.folder, mirror.read->root);
    if (text_is(fit->template->from->path, mirror.read->root)) {
        mirror_folder(&mirror, "", 0);
    } else {
        vec_each (file, &mirror.read->files)
            mirror_file(&mirror, (*file)->name);
        export->is_one_file = export->files.count == 1;
    }
    if (mirror.tag)
        mirror_parent(&mirror);
    fileset_free(&mirror.folder);
}
