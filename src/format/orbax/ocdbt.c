/* Numbers are LEB128 varints, and records are stored by columns: the first field of all, then the second of all. */
#include "format/orbax/ocdbt.h"

#include <inttypes.h>

#include "base/checked.h"
#include "codec/sniff.h"

#define MANIFEST_MAGIC "\x0c\xdb\x3a\x2a"
#define NODE_MAGIC "\x0c\xdb\x20\xde"
#define NO_ROOT UINT64_MAX
enum { MAGIC_BYTES = 4, HEADER_BYTES = 14, CRC_BYTES = 4, UUID_BYTES = 16, LONGEST_KEY = 2 * MAX_KEY_BYTES };

/* A place in a body. After a read past the end it is broken, and gives zeros. */
struct input {
    const uint8_t *at, *end;
    bool is_broken;
};

static const uint8_t *take_bytes(struct input *input, uint64_t count)
{
    input->is_broken |= count > (size_t)(input->end - input->at);
    if (input->is_broken)
        return NULL;
    input->at += count;
    return input->at - count;
}

static uint8_t take_byte(struct input *input)
{
    const uint8_t *byte = take_bytes(input, 1);
    return byte ? *byte : 0;
}

static uint64_t take_number(struct input *input)
{
    uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        uint8_t byte = take_byte(input);
        number |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < (shift == 63 ? 2 : 0x80))
            return number;
    }
    input->is_broken = true;
    return 0;
}

/* Each of the records that it counts takes at least a byte. */
static size_t take_count(struct input *input)
{
    uint64_t count = take_number(input);
    input->is_broken |= count > (size_t)(input->end - input->at);
    return input->is_broken ? 0 : count;
}

/* Passes over a column, and returns an input that reads it. */
static struct input take_column(struct input *input, size_t count)
{
    struct input column = *input;
    for (size_t i = 0; i < count && !input->is_broken; i++)
        take_number(input);
    return column;
}

/* A list of strings, each of which starts with some bytes of the one before. */
struct prefixed {
    size_t count, taken;
    struct input shared, lengths, suffixes;
    struct input marks; /* a length for each string: a path's base, or what a subtree's keys have in common */
    char text[LONGEST_KEY + 1];
    size_t length;
};

static void take_prefixed(struct input *input, struct prefixed *list, bool has_marks)
{
    list->count = take_count(input);
    list->taken = list->length = 0;
    list->shared = take_column(input, list->count ? list->count - 1 : 0);
    list->lengths = take_column(input, list->count);
    list->marks = take_column(input, has_marks ? list->count : 0);
    list->suffixes = *input;
    struct input lengths = list->lengths;
    for (size_t i = 0; i < list->count && !input->is_broken; i++)
        take_bytes(input, take_number(&lengths));
}

/* Leaves the next string in `text`. */
static bool next_string(struct prefixed *list)
{
    uint64_t shared = list->taken++ ? take_number(&list->shared) : 0, length = take_number(&list->lengths);
    const uint8_t *suffix = take_bytes(&list->suffixes, length);
    if (!suffix || shared > list->length || length > LONGEST_KEY - shared || memchr(suffix, '\0', length))
        return false;
    memcpy(list->text + shared, suffix, length);
    list->length = shared + length;
    list->text[list->length] = '\0';
    return true;
}

struct data_file {
    const char *path;
    size_t base_length; /* The paths in a node that lies in this file continue so much of its path. */
    struct file *file;  /* NULL until something refers to it */
    int rank;
};

struct walk {
    struct ocdbt *store;
    struct saved *saved;
    const char *folder;
    struct map visited;
    const char *last_key;
    uint64_t spent; /* the memory that the keys, the paths and the nodes have taken */
};

/* The manifest or a node, once its checksum has been verified. */
struct node {
    struct blob body;
    uint8_t *bytes;
    struct input input;
    struct prefixed strings;
    VEC(struct data_file) files;
    struct arena arena;
};

static int fail_malformed(const struct node *node, struct error *err)
{
    return fail_file(err, EIO, node->body.window.file->name, "holds a malformed OCDBT node; restore it from a copy");
}

static int spend(struct walk *walk, const struct node *node, uint64_t bytes, struct error *err)
{
    if ((walk->spent += bytes) <= MAX_OCDBT_MEMORY)
        return 0;
    return fail_file(err, PAST_LIMIT, node->body.window.file->name,
                     "the keys and nodes of the OCDBT store are past the limit of %" PRIu64 " MiB",
                     MAX_OCDBT_MEMORY / MiB);
}

static int check_envelope(struct window window, const uint8_t *bytes, const char *magic, struct error *err)
{
    const char *name = window.file->name;
    if (window.length < HEADER_BYTES + CRC_BYTES || memcmp(bytes, magic, MAGIC_BYTES) != 0)
        return fail_file(err, EIO, name, "has no OCDBT node at byte %" PRIu64 "; restore it from a copy",
                         window.offset);
    if (load_le(bytes + MAGIC_BYTES, 8) > window.length)
        return fail_file(err, EIO, name, "is cut short at %" PRIu64 " bytes; restore it from a copy",
                         window.offset + window.length);
    if (!ends_in_crc32c(bytes, window.length))
        return fail_file(err, EIO, name,
                         "the CRC of the OCDBT node at byte %" PRIu64 " does not match; restore it from a copy",
                         window.offset);
    if (bytes[HEADER_BYTES - 2] != 0 || bytes[HEADER_BYTES - 1] > 1)
        return fail_file(err, EINVAL, name, "has OCDBT version %d and compression %d, which are not known",
                         bytes[HEADER_BYTES - 2], bytes[HEADER_BYTES - 1]);
    return 0;
}

static int unpack_body(struct node *node, struct error *err)
{
    struct window plain;
    struct packed packed = {.window = node->body.window, .packing = PACKING_ZSTD, .most = MAX_UNPACKED_OTHER};
    if (unpack_acquire(&packed, &plain, err) < 0)
        return -1;
    node->body.inner.length = (uint32_t)plain.length;
    node->bytes = xrealloc(node->bytes, 1, plain.length + 1);
    node->input = (struct input){.at = node->bytes, .end = node->bytes + plain.length};
    int rc = window_read(plain, 0, node->bytes, plain.length, err);
    unpack_release(plain);
    return rc;
}

static int open_node(struct walk *walk, struct node *node, struct window window, const char *magic, struct error *err)
{
    struct file *file = window.file;
    file->vital = true;
    node->body.window = window;
    if (file_check(file, err) < 0)
        return -1;
    if (!range_fits(window.offset, window.length, (uint64_t)file->stamp.size)) {
        error_set_file(err, EIO, file->name, "is cut short at %" PRId64 " bytes; restore it from a copy",
                       file->stamp.size);
        return sniff_explain(window_whole(file), err);
    }
    if (window.length > MAX_UNPACKED_OTHER)
        return fail_file(err, PAST_LIMIT, file->name, "an OCDBT node is past the limit of %" PRIu64 " MiB",
                         MAX_UNPACKED_OTHER / MiB);
    node->bytes = xmalloc(window.length + 1);
    if (window_read(window, 0, node->bytes, window.length, err) < 0)
        return -1;
    if (check_envelope(window, node->bytes, magic, err) < 0)
        return sniff_explain(window_whole(file), err);
    window_part(window, HEADER_BYTES, window.length - HEADER_BYTES - CRC_BYTES, &node->body.window);
    if (!node->bytes[HEADER_BYTES - 1]) {
        memmove(node->bytes, node->bytes + HEADER_BYTES, node->body.window.length);
        node->input = (struct input){.at = node->bytes, .end = node->bytes + node->body.window.length};
    } else if (unpack_body(node, err) < 0) {
        return -1;
    }
    return spend(walk, node, blob_length(&node->body), err);
}

static void close_node(struct node *node)
{
    free(node->bytes);
    vec_free(&node->files);
    arena_free(&node->arena);
    free(node);
}

static int take_files(struct walk *walk, struct node *node, const char *base, struct error *err)
{
    struct prefixed *paths = &node->strings;
    take_prefixed(&node->input, paths, true);
    for (size_t i = 0; i < paths->count; i++) {
        uint64_t base_length = take_number(&paths->marks);
        if (node->input.is_broken || !next_string(paths) || base_length > paths->length)
            return fail_malformed(node, err);
        if (spend(walk, node, sizeof(struct data_file) + strlen(base) + paths->length, err) < 0)
            return -1;
        vec_push(&node->files, (struct data_file){.path = arena_format(&node->arena, "%s%s", base, paths->text),
                                                  .base_length = strlen(base) + base_length});
    }
    return 0;
}

/* NULL if the table has no such file. */
static const struct data_file *use_file(struct walk *walk, struct node *node, uint64_t number)
{
    if (number >= node->files.count)
        return NULL;
    struct data_file *data = &node->files.at[number];
    int64_t rank;
    if (data->file)
        return data;
    data->file = fileset_add(walk->saved->files, walk->folder, data->path);
    if (text_scan(arena_strndup(&node->arena, data->path, strcspn(data->path, "/")), "ocdbt.process_#", &rank) &&
        rank < MAX_RANKS) {
        data->rank = (int)rank;
        walk->store->processes = (int)max_i64(walk->store->processes, rank + 1);
    }
    return data;
}

/* Three columns that give ranges of data files. */
struct ranges {
    struct input files, offsets, lengths;
};

static const struct data_file *next_range(struct walk *walk, struct node *node, struct ranges *ranges, uint64_t length,
                                          struct blob *blob)
{
    const struct data_file *data = use_file(walk, node, take_number(&ranges->files));
    uint64_t offset = take_number(&ranges->offsets);
    if (!data || !range_fits(offset, length, INT64_MAX))
        return NULL;
    *blob = (struct blob){.window = {.file = data->file, .offset = offset, .length = length}, .rank = data->rank};
    return data;
}

static struct ranges take_ranges(struct input *input, size_t count, bool has_lengths)
{
    struct ranges ranges;
    ranges.files = take_column(input, count);
    ranges.offsets = take_column(input, count);
    ranges.lengths = take_column(input, has_lengths ? count : 0);
    return ranges;
}

static int add_key(struct walk *walk, struct node *node, const char *prefix, const struct blob *blob, struct error *err)
{
    struct ocdbt *store = walk->store;
    if (spend(walk, node, strlen(prefix) + node->strings.length + 2 * sizeof *blob, err) < 0)
        return -1;
    const char *key = arena_format(&store->arena, "%s%s", prefix, node->strings.text);
    if (walk->last_key && strcmp(walk->last_key, key) >= 0)
        return fail_malformed(node, err);
    walk->last_key = key;
    map_put(&store->values, key, arena_copy(&store->arena, blob, sizeof *blob));
    return 0;
}

static int read_leaf(struct walk *walk, struct node *node, const char *prefix, struct error *err)
{
    struct input *input = &node->input;
    take_prefixed(input, &node->strings, false);
    size_t count = node->strings.count, indirect = 0;
    struct input lengths = take_column(input, count), kinds = *input;
    for (size_t i = 0; i < count; i++)
        indirect += take_number(input) == 1;
    struct ranges ranges = take_ranges(input, indirect, false);
    for (size_t i = 0; i < count; i++) {
        struct blob blob;
        uint64_t length = take_number(&lengths), kind = take_number(&kinds), at = (size_t)(input->at - node->bytes);
        bool is_sound = kind == 1 ? next_range(walk, node, &ranges, length, &blob) != NULL
                                  : kind == 0 && take_bytes(input, length) && blob_part(&node->body, at, length, &blob);
        if (!is_sound || input->is_broken || !next_string(&node->strings))
            return fail_malformed(node, err);
        if (add_key(walk, node, prefix, &blob, err) < 0)
            return -1;
    }
    return input->is_broken || input->at != input->end ? fail_malformed(node, err) : 0;
}

/* How a parent describes one of its children. */
struct subtree {
    struct blob blob;
    const struct data_file *file;
    const char *prefix; /* of all its keys */
    int height;
};

static int read_subtree(struct walk *walk, const struct subtree *subtree, struct error *err);

static int read_interior(struct walk *walk, struct node *node, const struct subtree *own, struct error *err)
{
    struct prefixed *keys = &node->strings;
    take_prefixed(&node->input, keys, true);
    struct ranges ranges = take_ranges(&node->input, keys->count, true);
    for (size_t i = 0; i < keys->count; i++) {
        struct subtree child = {.height = own->height - 1};
        uint64_t common = take_number(&keys->marks);
        child.file = next_range(walk, node, &ranges, take_number(&ranges.lengths), &child.blob);
        if (node->input.is_broken || !child.file || !next_string(keys) || common > keys->length)
            return fail_malformed(node, err);
        if (spend(walk, node, sizeof *node + strlen(own->prefix) + common, err) < 0)
            return -1;
        child.prefix = arena_format(&node->arena, "%s%.*s", own->prefix, (int)common, keys->text);
        if (read_subtree(walk, &child, err) < 0)
            return -1;
    }
    return node->input.is_broken ? fail_malformed(node, err) : 0;
}

static int read_node(struct walk *walk, struct node *node, const struct subtree *own, struct error *err)
{
    struct window window = own->blob.window;
    const char *place = arena_format(&walk->store->arena, "%" PRIu64, window.offset);
    if (open_node(walk, node, window, NODE_MAGIC, err) < 0)
        return -1;
    if (take_byte(&node->input) != own->height || map_get_in(&walk->visited, window.file, place))
        return fail_malformed(node, err);
    map_put_in(&walk->visited, window.file, place, place);
    node->body.rank = own->blob.rank;
    if (take_files(walk, node, arena_strndup(&node->arena, own->file->path, own->file->base_length), err) < 0)
        return -1;
    return own->height ? read_interior(walk, node, own, err) : read_leaf(walk, node, own->prefix, err);
}

/* A damaged node costs only the keys below it. */
static int settle(struct walk *walk, int rc, const struct error *err)
{
    if (rc == 0 || err->code == PAST_LIMIT)
        return rc;
    walk->store->is_incomplete = true;
    saved_note_loss(walk->saved, err);
    return 0;
}

static int read_subtree(struct walk *walk, const struct subtree *subtree, struct error *err)
{
    struct node *node = xcalloc(1, sizeof *node);
    int rc = read_node(walk, node, subtree, err);
    close_node(node);
    return settle(walk, rc, err);
}

static int read_manifest(struct walk *walk, struct node *node, struct error *err)
{
    struct input *input = &node->input;
    struct file *file = fileset_add(walk->saved->files, walk->folder, OCDBT_MANIFEST);
    if (open_node(walk, node, window_whole(file), MANIFEST_MAGIC, err) < 0)
        return -1;
    take_bytes(input, UUID_BYTES);
    if (take_number(input) != 0)
        return fail_file(err, EINVAL, file->name, "keeps its versions in numbered manifests, which are not read");
    take_column(input, 2); /* the largest inline value, and the largest node */
    take_byte(input);      /* the arity of the tree of older versions */
    take_bytes(input, take_number(input) == 1 ? sizeof(int32_t) : 0); /* zstd's level */
    if (take_files(walk, node, "", err) < 0)
        return -1;
    size_t versions = take_count(input);
    take_column(input, versions);
    const uint8_t *heights = take_bytes(input, versions);
    struct ranges ranges = take_ranges(input, versions, true);
    if (input->is_broken || !versions)
        return fail_malformed(node, err);
    take_column(&ranges.files, versions - 1);
    take_column(&ranges.offsets, versions - 1);
    take_column(&ranges.lengths, versions - 1);
    uint64_t length = take_number(&ranges.lengths);
    if (length == NO_ROOT)
        return 0;
    struct subtree root = {.prefix = "", .height = heights[versions - 1]};
    root.file = next_range(walk, node, &ranges, length, &root.blob);
    return root.file ? read_subtree(walk, &root, err) : fail_malformed(node, err);
}

int ocdbt_read(struct ocdbt *store, struct saved *saved, const char *folder, struct error *err)
{
    struct walk walk = {.store = store, .saved = saved, .folder = folder};
    struct node *manifest = xcalloc(1, sizeof *manifest);
    int rc = read_manifest(&walk, manifest, err);
    close_node(manifest);
    map_free(&walk.visited);
    return settle(&walk, rc, err);
}

void ocdbt_free(struct ocdbt *store)
{
    map_free(&store->values);
    arena_free(&store->arena);
}
