/* Makes a tensor of a zarr array. Each chunk or sub-chunk becomes a piece, and none of their data is read. */
#include <inttypes.h>

#include "base/checked.h"
#include "codec/pickle_json.h"
#include "codec/sniff.h"
#include "format/orbax/orbax.h"
#include "format/orbax/zarr.h"

enum { LARGEST_DESCRIPTION = 1 << 20, INDEX_ENTRY_BYTES = 16, BATCH = 256, LARGEST_STAND_IN = 4096 };

struct chunk {
    int64_t start[MAX_AXES];
    struct blob blob; /* It has no file if the chunk is absent. */
    uint8_t *index;   /* of its sub-chunks; NULL if that cannot be read */
    struct error err;
};

struct array_reading {
    struct pytree *pytree;
    const char *name;
    struct zarr zarr;
    struct tensor *tensor;
    const int64_t *strides; /* within a block */
    struct shape blocks;    /* how many a chunk has on each axis */
    struct chunk *batch;
    bool has_filled;
};

static bool is_absent(const struct file *file)
{
    struct stat status;
    return file->fault && !file->adopted && lstat(file->path, &status) < 0 && errno == ENOENT;
}

static bool find_blob(struct pytree *pytree, const char *key, struct blob *blob)
{
    if (pytree->ocdbt) {
        const struct blob *found = map_get(&pytree->ocdbt->values, key);
        *blob = found ? *found : (struct blob){0};
        return found;
    }
    struct file *file = fileset_add(pytree->saved->files, pytree->folder, key);
    *blob = (struct blob){.window = is_absent(file) ? (struct window){0} : window_whole(file)};
    return blob->window.file;
}

static int fail_absent(struct pytree *pytree, const char *key, struct error *err)
{
    struct fileset *files = pytree->saved->files;
    if (!pytree->ocdbt)
        return fail_file(err, EIO, fileset_join(files, pytree->folder, key), "is missing; restore it from a copy");
    if (!pytree->ocdbt->is_incomplete)
        return fail_file(err, EIO, fileset_join(files, pytree->folder, OCDBT_MANIFEST),
                         "the key '%s' is missing; the save did not finish, or the files are of different saves", key);
    *err = pytree->saved->first_loss; /* One lost node is not reported for each of its keys. */
    return -1;
}

static int describe(struct array_reading *reading, struct error *err)
{
    struct pytree *pytree = reading->pytree;
    struct arena *arena = &pytree->saved->arena;
    const char *key = arena_format(arena, "%s/.zarray", reading->name);
    struct blob blob;
    if (!find_blob(pytree, key, &blob) && !find_blob(pytree, arena_format(arena, "%s/zarr.json", reading->name), &blob))
        return fail_absent(pytree, key, err);
    const char *place =
        pytree->ocdbt ? fileset_join(pytree->saved->files, pytree->folder, reading->name) : blob.window.file->name;
    if (blob_length(&blob) > LARGEST_DESCRIPTION)
        return fail_file(err, EIO, place, "is too long to be the description of an array");
    char *text = xcalloc(blob_length(&blob) + 1, 1);
    struct pickle *json = NULL;
    if (!pytree->ocdbt)
        json = orbax_parse_json(blob.window.file, err);
    else if (blob_read(&blob, text, err) == 0)
        json = pickle_from_json(text, blob_length(&blob), place, err);
    int rc = json ? zarr_describe(&reading->zarr, pickle_root(json), place, err) : -1;
    pickle_free(json);
    free(text);
    return rc;
}

/* False if the block lies wholly past the edge of the array. */
static bool box_at(const struct array_reading *reading, const int64_t *start, const struct shape *size, struct box *box)
{
    struct box whole = box_whole(&reading->zarr.shape);
    return box_intersect(&whole, start, size->dim, box);
}

static void add_piece(struct array_reading *reading, const struct box *box, struct source source, int rank)
{
    tensor_add_piece(reading->tensor, &reading->pytree->saved->arena, box, source, rank);
    reading->pytree->saved->piece_count++;
}

static void add_lost(struct array_reading *reading, const struct box *box, const struct blob *blob,
                     const struct error *err)
{
    saved_note_loss(reading->pytree->saved, err);
    if (blob->window.file)
        add_piece(reading, box, (struct source){.kind = SOURCE_LOST, .window = {.file = blob->window.file}},
                  blob->rank);
}

static int check_file(const struct blob *blob, struct error *err)
{
    struct file *file = blob->window.file;
    if (file_check(file, err) < 0)
        return -1;
    if (file->stamp.size > 0 && range_fits(blob->window.offset, blob->window.length, (uint64_t)file->stamp.size))
        return 0;
    error_set_file(err, EIO, file->name, "is cut short at %" PRId64 " bytes; restore it from a copy", file->stamp.size);
    return sniff_explain(window_whole(file), err);
}

/* A pointer or an error page in the place of a chunk's file is short, so only short files are looked into. */
static int check_block(const struct array_reading *reading, const struct blob *blob, uint64_t bytes, struct error *err)
{
    struct window window = blob->window;
    char magic[4] = "";
    if (check_file(blob, err) < 0)
        return -1;
    if (!reading->zarr.is_zstd && blob_length(blob) != bytes)
        error_set_file(err, EIO, window.file->name,
                       "is cut short or damaged: a chunk has %" PRIu64 " bytes, and not %" PRIu64
                       "; restore it from a copy",
                       blob_length(blob), bytes);
    else if (reading->zarr.is_zstd && !reading->pytree->ocdbt && window.file->stamp.size < LARGEST_STAND_IN &&
             (window_read(window, 0, magic, sizeof magic, err) < 0 || memcmp(magic, "\x28\xb5\x2f\xfd", 4) != 0))
        error_set_file(err, EIO, window.file->name, "is damaged: it holds no zstd data; restore it from a copy");
    else
        return 0;
    return blob->inner.length ? -1 : sniff_explain(window_whole(window.file), err);
}

static void add_block(struct array_reading *reading, const struct box *box, const struct blob *blob)
{
    const struct zarr *zarr = &reading->zarr;
    uint64_t bytes = (uint64_t)shape_count(&zarr->block) * dtype_size(zarr->dtype);
    struct source source = {.kind = SOURCE_WINDOW, .window = blob->window, .fixes = zarr->is_swapped ? FIX_SWAP : 0};
    struct error err;
    if (check_block(reading, blob, bytes, &err) < 0) {
        add_lost(reading, box, blob, &err);
        return;
    }
    if (zarr->is_zstd) {
        source.packing = PACKING_ZSTD_CHUNK;
        source.most = bytes;
        source.inner = blob->inner;
    } else if (blob->inner.length) {
        source.packing = PACKING_ZSTD;
        source.most = MAX_UNPACKED_OTHER;
        source.skip = blob->inner.offset;
    }
    if (zarr->is_fortran || volume(box->size, box->ndim) != shape_count(&zarr->block))
        source.strides = reading->strides;
    add_piece(reading, box, source, blob->rank);
}

static bool may_fill(const struct array_reading *reading)
{
    return reading->zarr.has_fill && reading->pytree->may_omit_fill;
}

static void add_fill(struct array_reading *reading, const struct box *box)
{
    add_piece(reading, box, source_of_constant(reading->zarr.fill, reading->zarr.dtype), 0);
}

static int read_index(const struct array_reading *reading, struct chunk *chunk, struct error *err)
{
    const struct zarr *zarr = &reading->zarr;
    const char *file = chunk->blob.window.file->name;
    uint64_t length = (uint64_t)shape_count(&reading->blocks) * INDEX_ENTRY_BYTES + (zarr->index_has_crc ? 4 : 0);
    struct blob index;
    if (check_file(&chunk->blob, err) < 0)
        return -1;
    if (blob_part(&chunk->blob, zarr->index_is_first ? 0 : blob_length(&chunk->blob) - length, length, &index)) {
        chunk->index = xmalloc(length);
        if (blob_read(&index, chunk->index, err) < 0)
            return -1;
        if (!zarr->index_has_crc || ends_in_crc32c(chunk->index, length))
            return 0;
    }
    error_set_file(err, EIO, file,
                   "is cut short or damaged: the CRC of a chunk's index does not match; restore it from a copy");
    return sniff_explain(window_whole(chunk->blob.window.file), err);
}

static int fetch_index(void *context, size_t number, size_t worker, struct error *unused)
{
    (void)worker, (void)unused;
    const struct array_reading *reading = context;
    struct chunk *chunk = &reading->batch[number];
    if (chunk->blob.window.file && read_index(reading, chunk, &chunk->err) < 0) {
        free(chunk->index);
        chunk->index = NULL;
    }
    return 0;
}

static void add_sub_chunks(struct array_reading *reading, const struct chunk *chunk)
{
    struct box grid = box_whole(&reading->blocks), box;
    for (int64_t i = 0, count = shape_count(&reading->blocks), start[MAX_AXES]; i < count; i++) {
        box_locate(&grid, i, start);
        for (int axis = 0; axis < grid.ndim; axis++)
            start[axis] = chunk->start[axis] + start[axis] * reading->zarr.block.dim[axis];
        if (!box_at(reading, start, &reading->zarr.block, &box))
            continue;
        const uint8_t *entry = chunk->index + i * INDEX_ENTRY_BYTES;
        uint64_t offset = load_le(entry, 8), length = load_le(entry + 8, 8);
        struct blob block;
        struct error err;
        if (offset == UINT64_MAX && length == UINT64_MAX && may_fill(reading)) {
            add_fill(reading, &box);
        } else if (blob_part(&chunk->blob, offset, length, &block)) {
            add_block(reading, &box, &block);
        } else {
            error_set_file(&err, EIO, chunk->blob.window.file->name, "a sub-chunk of '%s' is missing", reading->name);
            add_lost(reading, &box, &chunk->blob, &err);
        }
    }
}

static const char *key_of(const struct array_reading *reading, const struct chunk *chunk, struct buffer *key)
{
    key->length = 0;
    buffer_printf(key, "%s/", reading->name);
    zarr_chunk_key(&reading->zarr, chunk->start, key);
    return buffer_text(key);
}

static void add_chunk(struct array_reading *reading, struct chunk *chunk, struct buffer *key)
{
    struct pytree *pytree = reading->pytree;
    struct box box;
    box_at(reading, chunk->start, &reading->zarr.chunk, &box);
    if (!chunk->blob.window.file && may_fill(reading) && !(pytree->ocdbt && pytree->ocdbt->is_incomplete)) {
        add_fill(reading, &box);
        reading->has_filled = true;
    } else if (!chunk->blob.window.file) {
        fail_absent(pytree, key_of(reading, chunk, key), &chunk->err);
        if (!pytree->ocdbt)
            chunk->blob.window.file = fileset_add(pytree->saved->files, pytree->folder, buffer_text(key));
        add_lost(reading, &box, &chunk->blob, &chunk->err);
    } else if (!reading->zarr.has_index) {
        add_block(reading, &box, &chunk->blob);
    } else if (chunk->index) {
        add_sub_chunks(reading, chunk);
    } else {
        add_lost(reading, &box, &chunk->blob, &chunk->err);
    }
    free(chunk->index);
}

/* The indexes of a batch are read at the same time, since each may cost a round trip. */
static void add_batch(struct array_reading *reading, const struct box *grid, int64_t first, size_t count)
{
    struct buffer key = {0};
    for (size_t i = 0; i < count; i++) {
        struct chunk *chunk = &reading->batch[i];
        box_locate(grid, first + (int64_t)i, chunk->start);
        for (int axis = 0; axis < grid->ndim; axis++)
            chunk->start[axis] *= reading->zarr.chunk.dim[axis];
        chunk->index = NULL;
        *reading->pytree->absent += !find_blob(reading->pytree, key_of(reading, chunk, &key), &chunk->blob);
    }
    if (reading->zarr.has_index)
        parallel_for(count, storage_is_slow() ? IO_THREADS : 1, fetch_index, reading, &(struct error){0});
    for (size_t i = 0; i < count; i++)
        add_chunk(reading, &reading->batch[i], &key);
    buffer_free(&key);
}

static void lay_out(struct array_reading *reading, struct box *grid)
{
    const struct zarr *zarr = &reading->zarr;
    int ndim = zarr->shape.ndim;
    int64_t *strides = arena_alloc(&reading->pytree->saved->arena, (size_t)ndim, sizeof *strides);
    contiguous_strides(zarr->block.dim, ndim, strides);
    *grid = box_whole(&zarr->shape);
    reading->blocks.ndim = ndim;
    reading->strides = strides;
    for (int axis = 0; axis < ndim; axis++) {
        grid->size[axis] = divide_up(zarr->shape.dim[axis], zarr->chunk.dim[axis]);
        reading->blocks.dim[axis] = zarr->chunk.dim[axis] / zarr->block.dim[axis];
        if (zarr->is_fortran)
            strides[axis] = volume(zarr->block.dim, axis);
    }
}

static int add_chunks(struct array_reading *reading, const char *place, struct error *err)
{
    struct pytree *pytree = reading->pytree;
    struct box grid;
    lay_out(reading, &grid);
    int64_t count = volume(grid.size, grid.ndim), blocks;
    if (!checked_mul(count, shape_count(&reading->blocks), &blocks))
        blocks = INT64_MAX;
    if (saved_check_size(pytree->saved, (size_t)blocks, place, err) < 0)
        return -1;
    reading->batch = xcalloc((size_t)min_i64(count, BATCH), sizeof *reading->batch);
    for (int64_t first = 0; first < count && *pytree->absent <= MAX_ABSENT_CHUNKS; first += BATCH)
        add_batch(reading, &grid, first, (size_t)min_i64(count - first, BATCH));
    free(reading->batch);
    if (*pytree->absent > MAX_ABSENT_CHUNKS)
        return fail_file(err, PAST_LIMIT, place, "the checkpoint is past the limit of %zu absent chunks",
                         MAX_ABSENT_CHUNKS);
    return 0;
}

int pytree_read_array(struct pytree *pytree, const char *name, struct item *item, struct error *err)
{
    struct saved *saved = pytree->saved;
    struct array_reading reading = {.pytree = pytree, .name = name};
    const char *place = fileset_join(saved->files, pytree->folder, name);
    if (describe(&reading, err) < 0) {
        if (err->code == PAST_LIMIT)
            return -1;
        saved_note_loss(saved, err);
        item->lost = true;
        return 0;
    }
    item->tensor = reading.tensor = saved_new_tensor(saved, reading.zarr.dtype, &reading.zarr.shape);
    item->not_dense = *reading.zarr.odd_dtype ? arena_strdup(&saved->arena, reading.zarr.odd_dtype) : NULL;
    if (add_chunks(&reading, place, err) < 0)
        return -1;
    if (reading.has_filled && !pytree->ocdbt)
        problems_add(
            saved->problems, PROBLEM_NOTE,
            "%s: chunks without a file are read as zeros, since this save left out those that are zero; a lost "
            "file would look the same",
            place);
    return 0;
}
