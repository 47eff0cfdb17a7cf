/* How Megatron's checkpoints are found. A save folder has a folder for each iteration, and a tracker file names the
 * last. Only the legacy format has units of its own. The others are DCP folders, and are recognised once read. */
#include <inttypes.h>
#include <unistd.h>

#include "format/megatron/megatron.h"
#include "format/table.h"

#define TRACKER "latest_checkpointed_iteration.txt"

static void find_legacy(struct scan *scan)
{
    vec_each (name, &scan->listing->folders) {
        if (!*scan->listing->folder && text_after(*name, "mp_rank_") &&
            listing_find(fileset_list(scan->files, *name), LEGACY_MODEL_FILE)) {
            scan_add_folder(scan)->is_index = true;
            return;
        }
    }
}

/* Returns the text of a file in the root, or NULL. */
static char *read_text(struct fileset *files, const char *name, struct error *err)
{
    struct buffer text = {0};
    int rc = window_read_text(window_whole(fileset_add(files, "", name)), &text, err);
    char *copy = rc == 0 ? arena_strdup(&files->arena, buffer_text(&text)) : NULL;
    buffer_free(&text);
    return copy;
}

static int follow_tracker(struct fileset *files, const char **step, struct error *err)
{
    const char *name = TRACKER;
    if (access(fileset_join(files, files->root, name), F_OK) < 0)
        return 0;
    char *text = read_text(files, name, err);
    if (!text)
        return fail(err, err->code, "%s/%s", files->root, arena_strdup(&files->arena, err->text));
    strings lines = {0};
    int64_t iteration = 0;
    text_lines(text, &lines);
    const char *line = lines.count == 1 ? lines.at[0] : "";
    vec_free(&lines);
    if (!text_is(line, "release") && !text_to_count(line, &iteration))
        return fail(err, EINVAL, "%s/%s: holds neither a number nor 'release'; give an iteration's folder itself",
                    files->root, name);
    *step = text_is(line, "release") ? line : arena_format(&files->arena, "iter_%07" PRId64, iteration);
    vec_each (folder, &fileset_list(files, "")->folders)
        if (text_is(*folder, *step))
            return 0;
    return fail(err, ENOENT, "%s/%s: names %s, which is not there; give an iteration's folder itself", files->root,
                name, *step);
}

static struct part *part_labelled(const struct saved *saved, const char *label)
{
    vec_each (part, &saved->parts)
        if (text_is((*part)->label, label))
            return *part;
    return NULL;
}

static bool names_backend(struct fileset *files)
{
    struct error ignored;
    const char *name = listing_find(fileset_list(files, ""), "metadata.json");
    json_t *metadata = json_from_text(name ? read_text(files, name, &ignored) : NULL);
    bool is_named = text_is(json_get_text(metadata, "sharded_backend"), "torch_dist");
    json_decref(metadata);
    return is_named;
}

/* The dict that all ranks share is common.pt, or from 0.19 on an object, which is a list of one. */
static const struct item *find_common(struct saved *saved, const struct item *root)
{
    const struct part *file = part_labelled(saved, "common");
    const struct item *object = saved_find(saved, root, "common_state/shard_0_1");
    if (!object || object->first)
        return object ? object->first : file ? file->root : NULL;
    struct item *dict = arena_new(&saved->arena, struct item);
    dict->value = value_at(object->value, 0);
    return dict;
}

/* Returns the dict of the weights if the root is a state dict of Megatron's FSDP, or else NULL. */
static const struct item *find_fsdp_model(struct saved *saved, const struct item *root)
{
    const struct item *model = saved_find(saved, root, "model");
    const char *format = value_string(megatron_arg(megatron_value(saved, root, "args"), "ckpt_format"));
    if (!saved_find(saved, root, "checkpoint_version") || (format && !text_is(format, "fsdp_dtensor")))
        return NULL;
    item_each (item, model)
        if (strstr(item->name, "decoder.layers."))
            return model;
    return NULL;
}

static int recognise(struct saved *saved, struct error *err)
{
    struct part *part = saved->dcp_keys.count && !*saved->dcp_keys.at[0].folder ? part_labelled(saved, "") : NULL;
    if (!part)
        return 0;
    struct megatron megatron = {.saved = saved, .root = part->root};
    const struct item *common = find_common(saved, part->root), *fsdp_model = find_fsdp_model(saved, part->root);
    const struct part *train_state = part_labelled(saved, "train_state");
    if (!fsdp_model && !megatron_value(saved, common, "checkpoint_version").ref && !names_backend(saved->files))
        return 0;
    saved->writer = fsdp_model ? "Megatron fsdp_dtensor" : "Megatron torch_dist";
    megatron_show_common(&megatron, common);
    bridge_show_args(&megatron, fsdp_model ? fsdp_model : part->root, train_state ? train_state->root : NULL);
    int rc = 0;
    if (fsdp_model)
        fsdp_finish(&megatron, part);
    else
        rc = torch_dist_finish(&megatron, part, common, err);
    megatron_free(&megatron);
    return rc;
}

const struct format megatron_format = {
    .find = find_legacy,
    .read = legacy_read,
    .latest_step = follow_tracker,
    .recognise = recognise,
};
