#include "tree/checkpoint.h"

#include <inttypes.h>

#include "tree/scene.h"

enum { MOST_SCENES = 32, MOST_CACHED_SLOTS = 100000 };

struct checkpoint *checkpoint_open(struct location *location, const struct settings *settings, struct error *err)
{
    static _Atomic uint64_t serial;
    struct catalog *catalog = catalog_open(location, settings->state, &settings->naming, err);
    struct overlay *overlay = catalog ? overlay_open(catalog, &settings->overlay, err) : NULL;
    if (!overlay) {
        catalog_free(catalog);
        return NULL;
    }
    struct checkpoint *checkpoint = xmalloc(sizeof *checkpoint);
    *checkpoint = (struct checkpoint){1, ++serial, settings, catalog, overlay};
    lock_init(&checkpoint->lock, LOCK_CHECKPOINT);
    return checkpoint;
}

struct checkpoint *checkpoint_hold(struct checkpoint *checkpoint)
{
    checkpoint->references++;
    return checkpoint;
}

void checkpoint_drop(struct checkpoint *checkpoint)
{
    if (!checkpoint || --checkpoint->references > 0)
        return;
    vec_each (name, &checkpoint->listed_views)
        free((char *)*name);
    vec_free(&checkpoint->listed_views);
    vec_free(&checkpoint->scenes);
    overlay_free(checkpoint->overlay);
    catalog_free(checkpoint->catalog);
    lock_destroy(&checkpoint->lock);
    free(checkpoint);
}

static struct scene *take_scene(struct checkpoint *checkpoint, size_t index)
{
    struct scene **scenes = checkpoint->scenes.at, *scene = scenes[index];
    memmove(scenes + index, scenes + index + 1, (--checkpoint->scenes.count - index) * sizeof *scenes);
    return scene;
}

static void forget_scenes(struct checkpoint *checkpoint)
{
    while (checkpoint->scenes.count)
        scene_drop(checkpoint->scenes.at[--checkpoint->scenes.count]);
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    lock_take(&checkpoint->lock);
    checkpoint->closed = true;
    forget_scenes(checkpoint);
    lock_release(&checkpoint->lock);
    checkpoint_drop(checkpoint);
}

static struct scene *find_scene(struct checkpoint *checkpoint, const struct snapshot *snapshot, const char *name,
                                int64_t rank)
{
    struct scene *found = NULL;
    lock_take(&checkpoint->lock);
    for (size_t i = checkpoint->scenes.count; !found && i-- > 0;) {
        const struct scene *scene = checkpoint->scenes.at[i];
        if (scene->moment == snapshot && scene->rank == rank && text_is(scene->name, name)) {
            found = scene_hold(take_scene(checkpoint, i));
            vec_push(&checkpoint->scenes, found);
        }
    }
    lock_release(&checkpoint->lock);
    return found;
}

static struct scene *keep_scene(struct checkpoint *checkpoint, struct scene *scene)
{
    lock_take(&checkpoint->lock);
    if (checkpoint->scenes.count && checkpoint->scenes.at[0]->moment != scene->moment && !*scene->name)
        forget_scenes(checkpoint);
    if (!checkpoint->closed && (!checkpoint->scenes.count || checkpoint->scenes.at[0]->moment == scene->moment))
        vec_push(&checkpoint->scenes, scene_hold(scene));
    size_t slots = 0;
    vec_each (kept, &checkpoint->scenes)
        slots += (*kept)->rows.count;
    while (checkpoint->scenes.count > MOST_SCENES || (slots > MOST_CACHED_SLOTS && checkpoint->scenes.count > 4)) {
        struct scene *oldest = take_scene(checkpoint, 0);
        slots -= oldest->rows.count;
        scene_drop(oldest);
    }
    lock_release(&checkpoint->lock);
    return scene;
}

struct scene *checkpoint_root(struct checkpoint *checkpoint)
{
    struct snapshot *snapshot = overlay_snapshot(checkpoint->overlay);
    struct scene *scene = find_scene(checkpoint, snapshot, "", -1);
    if (!scene) {
        struct error cannot_fail;
        scene = keep_scene(
            checkpoint, scene_of_view(checkpoint, snapshot, "", view_make(snapshot, &(struct spec){0}, &cannot_fail)));
    }
    snapshot_drop(snapshot);
    return scene;
}

static int parse_name(const struct settings *settings, const char *name, struct spec *spec, struct error *err)
{
    if (*name != '@')
        return spec_parse(spec, name, ",", err);
    vec_each (view, &settings->views)
        if (text_is(view->name, name + 1))
            return spec_parse(spec, view->text, "\r\n", err);
    return fail(err, ENOENT, "no view has that name; give it one with --view %s=FILE", name + 1);
}

struct scene *checkpoint_view(struct scene *root, const char *name, struct error *err)
{
    struct checkpoint *checkpoint = root->checkpoint;
    struct scene *scene = find_scene(checkpoint, root->moment, name, -1);
    if (scene)
        return scene;
    struct spec spec = {0};
    struct view *view = NULL;
    if (parse_name(checkpoint->settings, name, &spec, err) == 0) {
        struct snapshot *snapshot =
            spec.saved ? snapshot_make(checkpoint->catalog, NULL, NULL, NULL, err) : snapshot_hold(root->moment);
        view = view_make(snapshot, &spec, err);
        snapshot_drop(snapshot);
    }
    spec_free(&spec);
    return view ? keep_scene(checkpoint, scene_of_view(checkpoint, root->moment, name, view)) : NULL;
}

struct scene *checkpoint_rank(struct scene *view, int64_t rank)
{
    struct scene *scene = find_scene(view->checkpoint, view->moment, view->name, rank);
    return scene ? scene : keep_scene(view->checkpoint, scene_of_rank(view, rank));
}

static bool is_always_listed(const char *name)
{
    return *name == '@' || text_is(name, "saved");
}

static const char **find_listed(struct checkpoint *checkpoint, const char *name)
{
    vec_each (listed, &checkpoint->listed_views)
        if (text_is(*listed, name))
            return listed;
    return NULL;
}

bool checkpoint_lists_view(struct checkpoint *checkpoint, const char *name)
{
    lock_take(&checkpoint->lock);
    bool listed = is_always_listed(name) || find_listed(checkpoint, name);
    lock_release(&checkpoint->lock);
    return listed;
}

void checkpoint_list_view(struct checkpoint *checkpoint, const char *name, bool listed)
{
    strings *names = &checkpoint->listed_views;
    lock_take(&checkpoint->lock);
    const char **known = find_listed(checkpoint, name);
    if (listed && !known && !is_always_listed(name))
        vec_push(names, xstrdup(name));
    if (!listed && known) {
        free((char *)*known);
        *known = names->at[--names->count];
    }
    lock_release(&checkpoint->lock);
}

void checkpoint_listed_views(struct checkpoint *checkpoint, struct arena *arena, strings *names)
{
    vec_push(names, "saved");
    vec_each (view, &checkpoint->settings->views)
        vec_push(names, arena_format(arena, "@%s", view->name));
    lock_take(&checkpoint->lock);
    vec_each (name, &checkpoint->listed_views)

        vec_push(names, arena_strdup(arena, *name));
    lock_release(&checkpoint->lock);
}

void checkpoint_note(struct checkpoint *checkpoint, const char *path, const char *text)
{
    problems_add(&checkpoint->catalog->problems, PROBLEM_NOTE, "%s%s%s", path ? path : "", path ? ": " : "", text);
}
