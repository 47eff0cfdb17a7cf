/* Gives the keys of export/dcp with their tensors and items, so that a StorageReader need not go through its files. */
#include "export/dcp.h"

#include "base/checked.h"
#include "base/json.h"
#include "library/handles.h"
#include "tensor/derive.h"
#include "tensor/gather.h"

static const char EXPORT_PATH[] = "export/dcp";

/* The loser of a race throws its plan away. */
static const struct export *planned(struct ckptfs_checkpoint *checkpoint)
{
    if (!checkpoint->dcp) {
        struct export *none = NULL, *made = export_make(export_kind_named("dcp"), checkpoint->top.subtree->view,
                                                        &checkpoint->dcp_options);
        if (!atomic_compare_exchange_strong(&checkpoint->dcp, &none, made))
            export_free(made);
    }
    return checkpoint->dcp;
}

static json_t *describe_key(const struct out_key *key, size_t number)
{
    json_t *steps = json_array();
    if (!value_is_set(key->steps))
        json_array_append_new(steps, json_text(key->key));
    for (size_t i = 0; i < value_length(key->steps); i++) {
        struct value step = value_at(key->steps, i);
        json_array_append_new(steps,
                              value_string(step) ? json_text(value_string(step)) : json_integer(value_int_or(step, 0)));
    }
    return json_pack("[I,o,o,b]", (json_int_t)number, json_text(key->key), steps, key->entry && !key->as_number);
}

/* As in the export, a rank that the view adds repeats the values of a saved one, and a rank beyond those has none. */
static int describe_keys(const struct export *export, int64_t rank, json_t *list, struct error *err)
{
    const struct dcp_plan *plan = export->plan;
    bool has_own = plan->owners && rank < max_i64(plan->owners, export->view->spec.ranks);
    int64_t owner = has_own ? rank % plan->owners + 1 : 0;
    struct map seen = {0};
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < plan->keys.count; i++) {
        const struct out_key *key = &plan->keys.at[i], *same = map_get(&seen, key->key);
        if (key->owner && key->owner != owner)
            continue;
        if (same && !text_is(same->folder, key->folder))
            rc = fail(err, EINVAL, "%s: the folders %s and %s both have the key %s; give one of them",
                      export->model->from->path, same->folder, key->folder, key->key);
        map_put(&seen, key->key, key);
        json_array_append_new(list, describe_key(key, i));
    }
    map_free(&seen);
    return rc;
}

static int list_keys(void *context, struct error *err)
{
    struct request *request = context;
    struct node *top = &request->checkpoint->top;
    const char *absence = subtree_export_absence(top->subtree, export_kind_named("dcp"));
    if (absence)
        return fail(err, ENOENT, "%s: is absent: %s", EXPORT_PATH, absence);
    const struct export *export = planned(request->checkpoint);
    if (export->refusal)
        return fail(err, EIO, "%s: %s", EXPORT_PATH, export->refusal);
    vec_each (note, &export->notes)
        node_note(top, EXPORT_PATH, *note);
    struct buffer text = {0};
    json_t *list = json_array();
    int rc = describe_keys(export, request->number, list, err);
    if (rc == 0) {
        json_write(&text, list);
        request->result = buffer_text(&text);
    }
    json_decref(list);
    return rc;
}

char *ckptfs_private_dcp_keys(struct ckptfs_checkpoint *checkpoint, int64_t rank, struct ckptfs_error *error)
{
    return library_request(list_keys, (struct request){.checkpoint = checkpoint, .number = rank}, error);
}

static const struct out_key *key_of(const struct request *request)
{
    const struct dcp_plan *plan = planned(request->checkpoint)->plan;
    return &plan->keys.at[request->number];
}

/* A count that was resized to the new number of shards repeats its first element. */
static int open_tensor(void *context, struct error *err)
{
    struct request *request = context;
    const struct out_key *key = key_of(request);
    struct tensor *saved = key->entry->tensor;
    bool is_resized = !shape_equal(&key->shape, &saved->shape);
    char first[MAX_ELEMENT_BYTES];
    if (is_resized && gather_box(saved, &(struct box){.ndim = 1, .size = {1}}, first, err) < 0)
        return fail_in(err, "%s", key->entry->path);
    struct ckptfs_tensor *tensor = request->result =
        tensor_handle_new(request->checkpoint, &request->checkpoint->top, key->entry->path);
    tensor->tensor = is_resized ? tensor_constant(&tensor->arena, saved->dtype, &key->shape, first) : saved;
    return 0;
}

struct ckptfs_tensor *ckptfs_private_dcp_tensor(struct ckptfs_checkpoint *checkpoint, size_t number,
                                                struct ckptfs_error *error)
{
    return library_request(open_tensor, (struct request){.checkpoint = checkpoint, .number = (int64_t)number}, error);
}

static int add_unpacked(const struct packed *packed, struct buffer *out, struct error *err)
{
    struct window plain;
    if (unpack_acquire(packed, &plain, err) < 0)
        return -1;
    int rc = window_read_afresh(plain, 0, buffer_extend(out, plain.length), plain.length, err);
    unpack_release(plain);
    return rc;
}

static int open_item(void *context, struct error *err)
{
    struct request *request = context;
    const struct out_key *key = key_of(request);
    struct vfile *contents = vfile_new();
    if (!key->bytes || key->bytes->packing == PACKING_NONE) {
        dcp_write_item(planned(request->checkpoint), &(struct chunk){.key = key}, contents);
    } else if (add_unpacked(key->bytes, &contents->bytes, err) < 0) {
        vfile_free(contents);
        return fail_in(err, "%s", key->key);
    }
    vfile_finish(contents);
    struct ckptfs_file *file = request->result =
        file_handle_new(request->checkpoint, &request->checkpoint->top, key->key);
    file->contents = contents;
    return 0;
}

struct ckptfs_file *ckptfs_private_dcp_file(struct ckptfs_checkpoint *checkpoint, size_t number,
                                            struct ckptfs_error *error)
{
    return library_request(open_item, (struct request){.checkpoint = checkpoint, .number = (int64_t)number}, error);
}
