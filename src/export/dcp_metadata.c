/* Pickles DCP's .metadata, with the class names that every release from torch 2.1 on can load. */
#include "export/dcp.h"

enum { METADATA, TENSOR, BYTES, CHUNK, INDEX, STORAGE, PROPERTIES, MEMORY_FORMAT, SIZE, LAYOUT, CLASS_COUNT };
enum { FQN = CLASS_COUNT, OFFSET, OFFSETS, SIZES, LENGTH, RELATIVE_PATH, POSITION, WORD_END };

static const char *const CLASSES[CLASS_COUNT][2] = {
    [METADATA] = {"torch.distributed.checkpoint.metadata", "Metadata"},
    [TENSOR] = {"torch.distributed.checkpoint.metadata", "TensorStorageMetadata"},
    [BYTES] = {"torch.distributed.checkpoint.metadata", "BytesStorageMetadata"},
    [CHUNK] = {"torch.distributed.checkpoint.metadata", "ChunkStorageMetadata"},
    [INDEX] = {"torch.distributed.checkpoint.metadata", "MetadataIndex"},
    [STORAGE] = {"torch.distributed.checkpoint.filesystem", "_StorageInfo"},
    [PROPERTIES] = {"torch.distributed._shard.sharded_tensor.metadata", "TensorProperties"},
    [MEMORY_FORMAT] = {"torch.distributed._shard.sharded_tensor.metadata", "MEM_FORMAT_ENCODING"},
    [SIZE] = {"torch", "Size"},
    [LAYOUT] = {"torch.serialization", "_get_layout"},
};

static const char *const WORDS[] = {"fqn", "offset", "offsets", "sizes", "length", "relative_path", "index"};

/* What is said for every chunk is said once, and recalled. */
static void write_vocabulary(struct buffer *out)
{
    pickle_op(out, OP_MARK);
    for (int slot = 0; slot < WORD_END; slot++) {
        if (slot < CLASS_COUNT)
            pickle_global(out, CLASSES[slot][0], CLASSES[slot][1]);
        else
            pickle_string(out, WORDS[slot - CLASS_COUNT]);
        pickle_remember(out, (uint8_t)slot);
    }
    pickle_op(out, OP_POP_MARK);
}

static void new_object(struct buffer *out, uint8_t class)
{
    pickle_recall(out, class);
    pickle_op(out, OP_EMPTY_TUPLE);
    pickle_op(out, OP_NEWOBJ);
}

static void open_object(struct buffer *out, uint8_t class)
{
    new_object(out, class);
    pickle_open_dict(out);
}

static void close_object(struct buffer *out)
{
    pickle_close_dict(out);
    pickle_op(out, OP_BUILD);
}

static void call_with_one(struct buffer *out)
{
    pickle_op(out, OP_TUPLE1);
    pickle_op(out, OP_REDUCE);
}

static void write_size(struct buffer *out, const int64_t *numbers, int count)
{
    pickle_recall(out, SIZE);
    pickle_int_tuple(out, numbers, count);
    call_with_one(out);
}

static void write_properties(struct buffer *out, enum dtype dtype)
{
    new_object(out, PROPERTIES);
    pickle_op(out, OP_MARK);
    pickle_global(out, "torch", dtype_name(dtype));
    pickle_recall(out, LAYOUT);
    pickle_string(out, "torch.strided");
    call_with_one(out);
    pickle_op(out, OP_NEWFALSE); /* requires_grad */
    pickle_recall(out, MEMORY_FORMAT);
    pickle_int(out, 0);
    call_with_one(out);
    pickle_op(out, OP_NEWFALSE); /* pin_memory */
    pickle_op(out, OP_TUPLE);
    pickle_op(out, OP_BUILD);
}

static void write_description(struct buffer *out, const struct out_key *key, const struct chunk *chunks)
{
    if (!key->entry || key->as_number) {
        new_object(out, BYTES);
        return;
    }
    open_object(out, TENSOR);
    pickle_string(out, "properties");
    write_properties(out, key->entry->tensor->dtype);
    pickle_string(out, "size");
    write_size(out, key->shape.dim, key->shape.ndim);
    pickle_string(out, "chunks");
    pickle_op(out, OP_EMPTY_LIST);
    for (size_t i = 0; i < key->chunk_count; i++) {
        const struct chunk *chunk = &chunks[i];
        open_object(out, CHUNK);
        pickle_recall(out, OFFSETS);
        write_size(out, chunk->start, key->shape.ndim);
        pickle_recall(out, SIZES);
        write_size(out, chunk->size, key->shape.ndim);
        close_object(out);
        pickle_op(out, OP_APPEND);
    }
    close_object(out);
}

static void write_storage(struct buffer *out, const struct chunk *chunk, int64_t position, size_t folder_length)
{
    open_object(out, INDEX);
    pickle_recall(out, FQN);
    pickle_string(out, chunk->key->key);
    if (chunk->size) {
        pickle_recall(out, OFFSET);
        write_size(out, chunk->start, chunk->key->shape.ndim);
        pickle_recall(out, POSITION);
        pickle_int(out, position);
    }
    close_object(out);
    open_object(out, STORAGE);
    pickle_recall(out, RELATIVE_PATH);
    pickle_string(out, chunk->file + folder_length);
    pickle_recall(out, OFFSET);
    pickle_int(out, (int64_t)chunk->offset);
    pickle_recall(out, LENGTH);
    pickle_int(out, (int64_t)chunk->length);
    if (chunk->is_zstd) {
        pickle_string(out, "transform_descriptors");
        pickle_op(out, OP_EMPTY_LIST);
        pickle_string(out, "stream.zstd/1");
        pickle_op(out, OP_APPEND);
    }
    close_object(out);
    pickle_op(out, OP_SETITEM);
}

static void write_steps(struct buffer *out, const struct out_key *key)
{
    pickle_op(out, OP_MARK);
    if (!value_is_set(key->steps))
        pickle_string(out, key->key);
    for (size_t i = 0; i < value_length(key->steps); i++) {
        struct value step = value_at(key->steps, i);
        if (value_string(step))
            pickle_string(out, value_string(step));
        else
            pickle_int(out, value_int_or(step, 0));
    }
    pickle_op(out, OP_TUPLE);
}

void dcp_build_metadata(const struct export *export, const struct export_file *file, struct vfile *vfile)
{
    static const char *const tables[] = {"state_dict_metadata", "planner_data", "storage_data"};
    const struct dcp_plan *plan = export->plan;
    const char *folder = file->subject;
    struct buffer *out = &vfile->bytes;
    pickle_begin(out);
    write_vocabulary(out);
    open_object(out, METADATA);
    for (int table = 0; table < 3; table++) {
        pickle_string(out, tables[table]);
        pickle_op(out, OP_EMPTY_DICT);
        vec_each (key, &plan->keys) {
            const struct chunk *chunks = key->chunk_count ? &plan->chunks.at[key->first_chunk] : NULL;
            if ((folder && !text_is(key->folder, folder)) || (key->owner && key->owner != (int64_t)file->first))
                continue;
            for (size_t i = 0; table == 2 && i < key->chunk_count; i++)
                write_storage(out, &chunks[i], (int64_t)i, folder && *folder ? strlen(folder) + 1 : 0);
            if (table == 2)
                continue;
            pickle_string(out, key->key);
            if (table == 0)
                write_description(out, key, chunks);
            else
                write_steps(out, key);
            pickle_op(out, OP_SETITEM);
        }
    }
    close_object(out);
    pickle_op(out, OP_STOP);
}
