/* Pieces as the index keeps them. */
#include "index/piece_text.h"
#include "samples.h"

/* Mostly the usual value, so that each field is at times the only one that keeps a piece from its short form. */
static uint64_t rarely(uint64_t below)
{
    return one_in(5) ? random_below(below) : 0;
}

static void add_random_piece(struct tensor *tensor, const struct fileset *files, struct arena *arena)
{
    static const uint8_t kinds[] = {SOURCE_WINDOW, SOURCE_ITEM, SOURCE_LOST, SOURCE_CONSTANT};
    struct box box = random_box(&tensor->shape);
    struct source source = {.kind = RANDOM_OF(kinds)};
    if (source.kind == SOURCE_CONSTANT) {
        random_fill(source.constant, sizeof source.constant);
        if (one_in(4))
            memcpy(source.constant, &(double){-0.0}, sizeof(double)); /* as an integer, it has no opposite */
    } else {
        source.window.file = files->files.at[random_below(files->files.count)];
        source.window.offset = random_below(MAX_TENSOR_BYTES);
        source.window.length = random_below(MAX_TENSOR_BYTES);
        source.skip = rarely(MAX_TENSOR_BYTES);
        source.fixes = (uint8_t)rarely(8);
        source.packing = (uint8_t)rarely(3);
        source.most = source.packing ? random_below(MAX_TENSOR_BYTES) : 0;
        if (source.packing)
            source.inner = (struct inner_range){(uint32_t)rarely(UINT32_MAX), (uint32_t)rarely(UINT32_MAX)};
        int64_t *strides = box.ndim && one_in(5) ? arena_alloc(arena, MAX_AXES, sizeof *strides) : NULL;
        for (int axis = 0; strides && axis < box.ndim; axis++)
            strides[axis] = random_between(0, 3) << 32;
        source.strides = strides;
    }
    struct piece *piece = tensor_add_piece(tensor, arena, &box, source, (int)random_between(-1, 1000));
    piece->copy = (uint32_t)rarely(4);
    if (one_in(5)) {
        piece->flat_start = random_between(0, volume(box.size, box.ndim));
        piece->flat_count = random_between(0, volume(box.size, box.ndim) - piece->flat_start);
    }
}

static void check_same_piece(const struct piece *got, const struct piece *wanted, int ndim)
{
    const struct source *a = &got->source, *b = &wanted->source;
    size_t bytes = (size_t)ndim * sizeof(int64_t);
    CHECK_BYTES(got->start, wanted->start, bytes);
    CHECK_BYTES(got->size, wanted->size, bytes);
    CHECK(got->flat_start == wanted->flat_start && got->flat_count == wanted->flat_count);
    CHECK(got->rank == wanted->rank && got->copy == wanted->copy);
    CHECK(a->kind == b->kind && a->packing == b->packing && a->fixes == b->fixes);
    if (b->kind == SOURCE_CONSTANT) {
        CHECK_BYTES(a->constant, b->constant, sizeof a->constant);
        return;
    }
    CHECK_BYTES(&a->window, &b->window, sizeof a->window);
    CHECK_BYTES(&a->inner, &b->inner, sizeof a->inner);
    CHECK(a->skip == b->skip && a->most == b->most && !a->strides == !b->strides);
    CHECK_BYTES(a->strides, b->strides, b->strides ? bytes : 0);
}

static void random_pieces_come_back(void)
{
    struct fileset files = {0};
    for (size_t number = 0; number < 12; number++) {
        vec_push(&files.files, file_adopt(-1, "shard"));
        files.files.at[number]->number = number;
    }
    for (int number = 0; number < 3000; number++) {
        struct shape shape = random_shape(200);
        struct tensor tensor, back;
        struct arena arena = {0};
        struct buffer text = {0};
        for (bool longest = one_in(10); longest && shape.ndim < MAX_AXES;)
            shape.dim[shape.ndim++] = 1;
        tensor_init(&tensor, DT_COMPLEX128, &shape);
        tensor_init(&back, DT_COMPLEX128, &shape);
        for (size_t left = random_below(5); left > 0; left--)
            add_random_piece(&tensor, &files, &arena);
        pieces_write(&text, &tensor);
        check_case("%s", buffer_text(&text));

        json_t *parsed = json_loads(text.data, 0, NULL); /* the `shards` view opens it as JSON */
        CHECK(json_is_array(parsed) && json_array_size(parsed) == tensor.pieces.count);
        pieces_read(text.data, &back, tensor.pieces.count, &files, &arena);
        CHECK_INT(back.pieces.count, tensor.pieces.count);
        for (size_t i = 0; i < tensor.pieces.count; i++)
            check_same_piece(&back.pieces.at[i], &tensor.pieces.at[i], shape.ndim);
        json_decref(parsed);
        tensor_release(&tensor);
        tensor_release(&back);
        buffer_free(&text);
        arena_free(&arena);
    }
    fileset_free(&files);
}

const struct test TESTS[] = {
    TEST(random_pieces_come_back),
    {NULL},
};
