/* Some exports take a file from beside the weights as it is. An edit of the extras that it holds must not be lost
 * there.
 */
#include "codec/pickle_write.h"
#include "export/resume.h"
#include "format/filename.h"
#include "model/surgery.h"

static const char *label_of(struct export *export, const char *name)
{
    const char *leaf = text_last(name, '/');
    size_t length = text_has_suffix(leaf, ".json") ? strlen(leaf) - strlen(".json") : filename_stem_length(leaf);
    return arena_format(&export->arena, "extra/%.*s", (int)length, leaf);
}

static bool is_under(const char *label, const char *path)
{
    const char *rest = text_after(path, label);
    return rest && (!*rest || *rest == '/');
}

bool export_add_edited_file(struct export *export, const char *name)
{
    const struct model *model = export->source->saved;
    const char *label = label_of(export, name);
    const struct entry *edited = NULL, *whole = model_find(model, label);
    entry_list extras = {0};
    bool is_left = false;
    model_edited_extras(model, &extras);
    vec_each (extra, &extras)
        edited = is_under(label, (*extra)->path) ? *extra : edited;
    vec_free(&extras);
    for (size_t i = 0; edited && i < model->extras.count; i++)
        is_left |= is_under(label, model_extra_at(model, (int64_t)i)->path);
    if (!edited || !is_left)
        return edited;
    if (whole && !whole->tensor && text_has_suffix(name, ".json"))
        export_add_json(export, name, whole->value)->completes = false;
    else if (whole && !whole->tensor && !text_has_suffix(name, ".pkl") && !value_obstacle(whole->value, UNPICKLER_FREE))
        export_add_value(export, name, whole->value, UNPICKLER_FREE);
    else
        export_refuse(export,
                      "%s was edited, and %s cannot be written again without a template; use `ckptfs convert --like`",
                      edited->path, text_last(name, '/'));
    return true;
}

void export_check_edited_items(struct export *export)
{
    const struct model *model = export->source->saved;
    const struct listing *listing = map_get(&model->from->files->listings_by_name, "");
    entry_list extras = {0};
    struct map keyed = {0};
    model_edited_extras(model, &extras);
    if (extras.count)
        vec_each (key, provenance_keys(model->from->remade_from->from))
            if (key->path)
                map_put(&keyed, key->path, key);
    vec_each (each, &extras) {
        const struct entry *extra = *each;
        bool has_place = map_get(&keyed, extra->path);
        for (size_t i = 0; listing && !extra->has_flat_key && !has_place && i < listing->files.count; i++)
            has_place = is_under(label_of(export, listing->files.at[i]), extra->path);
        if (!has_place)
            export_refuse(export,
                          "%s was edited, and the item that holds it cannot be written again without a template; use "
                          "`ckptfs convert --like`",
                          extra->path);
    }
    map_free(&keyed);
    vec_free(&extras);
}
