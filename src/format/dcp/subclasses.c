/* Opening a chunk of every key would make each first mount wait for storage. But a dense chunk is its elements and a
 * zip of nearly constant size around them, so only a chunk of some other length is opened, once for each such size.
 * Once one has turned out to be a subclass, a chunk of every key is. A compressed chunk's length says nothing, and it
 * is left alone. */
#include "format/dcp/subclasses.h"

#include "base/checked.h"
#include "codec/ref_map.h"
#include "format/subclass.h"

/* Releases of torch from 2.1 on put between 700 and 1,700 bytes around the elements. */
enum { MOST_DENSE_OVERHEAD = 1800 };
/* In a matrix as small as this, what a subclass saves may just make up for its longer pickle. */
enum { SMALL_MATRIX_BYTES = 16 << 10 };

static const struct piece *first_chunk(const struct tensor *tensor)
{
    for (size_t i = 0; tensor && i < tensor->pieces.count; i++) {
        const struct piece *piece = &tensor->pieces.at[i];
        if (piece->source.kind == SOURCE_ITEM && !piece->source.window.file->fault)
            return piece;
    }
    return NULL;
}

static struct packed bytes_of(const struct piece *piece)
{
    return (struct packed){
        .window = piece->source.window, .packing = piece->source.packing, .most = piece->source.most};
}

/* A chunk that cannot be opened is reported when it is read. */
static bool is_in_parts(const struct piece *chunk)
{
    struct torchsave save;
    struct error ignored;
    bool found = torchsave_open(&save, bytes_of(chunk), false, &ignored) == 0 && subclass_is_in_parts(save.root);
    torchsave_close(&save);
    return found;
}

static bool has_subclass(const struct saved *saved, size_t first_key)
{
    struct ref_map tried = {0};
    bool found = false;
    for (size_t k = first_key; !found && k < saved->dcp_keys.count; k++) {
        const struct tensor *tensor = saved->dcp_keys.at[k].item->tensor;
        const struct piece *chunk = first_chunk(tensor);
        if (!chunk || chunk->source.packing)
            continue;
        uint64_t bytes = (uint64_t)volume(chunk->size, tensor->shape.ndim) * dtype_size(tensor->dtype);
        uint64_t overhead = chunk->source.window.length - bytes; /* It wraps around if the chunk is the shorter. */
        bool is_small_matrix = tensor->shape.ndim >= 2 && bytes <= SMALL_MATRIX_BYTES;
        if ((overhead <= MOST_DENSE_OVERHEAD && !is_small_matrix) || ref_map_get(&tried, overhead << 1 | 1))
            continue;
        ref_map_put(&tried, overhead << 1 | 1, true);
        found = is_in_parts(chunk);
    }
    ref_map_free(&tried);
    return found;
}

struct chunk {
    struct item *item;
    const struct tensor *tensor;
    const struct piece *piece;
};

static int use_chunk(void *context, size_t index, struct unfolder *unfolder, struct error *err)
{
    const struct chunk *chunk = (const struct chunk *)context + index;
    struct shard_place place = {
        .whole = chunk->tensor->shape,
        .box = box_of(chunk->piece->start, chunk->piece->size, chunk->tensor->shape.ndim),
        .is_known = true,
    };
    if (!subclass_is_in_parts(unfolder->save->root))
        return fail_file(err, EINVAL, unfolder->walk.name, "a chunk of %s is of another class than the others",
                         chunk->item->key);
    return subclass_unfold(unfolder, unfolder->save->root, &place, chunk->item, 0, err);
}

int dcp_open_subclasses(struct saved *saved, size_t first_key, struct error *err)
{
    if (!has_subclass(saved, first_key))
        return 0;
    VEC(struct torch_file) files = {0};
    VEC(struct chunk) chunks = {0};
    for (size_t k = first_key; k < saved->dcp_keys.count; k++) {
        struct item *item = saved->dcp_keys.at[k].item;
        const struct tensor *tensor = item->tensor;
        if (!first_chunk(tensor) || !is_in_parts(first_chunk(tensor)))
            continue;
        item->tensor = NULL;
        vec_each (piece, &tensor->pieces) {
            if (piece->source.kind == SOURCE_ITEM && volume(piece->size, tensor->shape.ndim) > 0) {
                vec_push(&files, (struct torch_file){.bytes = bytes_of(piece), .rank = piece->rank});
                vec_push(&chunks, (struct chunk){.item = item, .tensor = tensor, .piece = piece});
            }
        }
    }
    int rc = unfold_each(saved, files.at, files.count, use_chunk, chunks.at, err);
    vec_free(&files);
    vec_free(&chunks);
    return rc;
}
