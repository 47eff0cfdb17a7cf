/* Boxes and overlaps, against counting elements one by one. */
#include "samples.h"
#include "tensor/layout.h"

enum { LONGEST = 4, MOST_ELEMENTS = 1024, MOST_PIECES = 8 };

static void mark(uint8_t *counts, const struct shape *shape, const struct box *box)
{
    CHECK(box_fits(box, shape));
    for (int64_t i = 0, count = volume(box->size, box->ndim); i < count; i++)
        counts[plain_place(shape, box, i)]++;
}

static int check_split(const struct shape *shape, const struct box *box, int64_t first, int64_t count)
{
    struct box parts[MAX_RANGE_BOXES];
    int made = box_split_range(box, first, count, parts);
    int64_t next = first;
    CHECK(made <= max_i64(2 * box->ndim - 1, 1));
    for (const struct box *part = parts; part < parts + made; part++) {
        int64_t length = volume(part->size, part->ndim);
        CHECK(length > 0 && box_fits(part, shape));
        for (int64_t i = 0; i < length; i++)
            CHECK_INT(plain_place(shape, part, i), plain_place(shape, box, next++));
    }
    CHECK_INT(next, first + count);
    return made;
}

static void a_range_splits_into_boxes_in_order(void)
{
    for (int number = 0; number < 10000; number++) {
        check_case("%d", number);
        struct shape shape = random_shape(6);
        struct box box = random_box(&shape);
        int64_t total = volume(box.size, box.ndim), first = random_between(0, total);
        check_split(&shape, &box, first, random_between(0, total - first));
    }
}

static void the_worst_range_fits_the_array(void)
{
    struct shape shape = {.ndim = MAX_AXES};
    for (int axis = 0; axis < MAX_AXES; axis++)
        shape.dim[axis] = axis ? 2 : 3;
    struct box whole = box_whole(&shape);
    CHECK_INT(check_split(&shape, &whole, 1, shape_count(&shape) - 2), 2 * MAX_AXES - 1);
}

static void subtraction_leaves_each_other_element_once(void)
{
    for (int number = 0; number < 3000; number++) {
        check_case("%d", number);
        struct shape shape = random_shape(LONGEST);
        uint8_t taken[MOST_ELEMENTS] = {0}, left[MOST_ELEMENTS] = {0};
        boxes list = {0};
        vec_push(&list, box_whole(&shape));
        for (int64_t turns = random_between(1, 5); turns > 0; turns--) {
            struct box box = random_box(&shape);
            mark(taken, &shape, &box);
            boxes_subtract(&list, &box);
        }
        vec_each (box, &list)
            mark(left, &shape, box);
        for (int64_t i = 0; i < shape_count(&shape); i++)
            CHECK_INT(left[i], !taken[i]);
        vec_free(&list);
    }
}

static void chunks_are_those_of_torch(void)
{
    static const int64_t cases[][5] = {
        /* the length, then the four parts */
        {8, 2, 2, 2, 2}, {10, 3, 3, 3, 1}, {9, 3, 3, 3, 0}, {5, 2, 2, 1, 0}, {1, 1, 0, 0, 0}, {0, 0, 0, 0, 0},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        for (int64_t index = 0, start = 7; index < 4; start += cases[i][++index]) {
            struct box box = {2, {0, 7}, {3, cases[i][0]}};
            box_chunk(&box, 1, 4, index);
            CHECK_INT(box.start[1], start);
            CHECK_INT(box.size[1], cases[i][1 + index]);
            CHECK_INT(box.size[0], 3);
        }
    }
}

static void shapes_that_overflow_are_not_sane(void)
{
    CHECK(shape_is_sane(&(struct shape){0}));
    CHECK(shape_is_sane(&(struct shape){2, {1 << 20, 1 << 20}}));
    CHECK(!shape_is_sane(&(struct shape){1, {-1}}));
    CHECK(!shape_is_sane(&(struct shape){2, {1LL << 32, 1LL << 32}}));
    CHECK(!shape_is_sane(&(struct shape){3, {0, 1LL << 40, 1LL << 40}}));
    CHECK(!box_fits(&(struct box){1, {INT64_MAX}, {2}}, &(struct shape){1, {4}}));
}

/* Bit j of a piece's word says that it shares an element with piece j. */
static void note_pair(void *context, struct piece *a, struct piece *b)
{
    unsigned *found = context;
    found[a->rank] |= 1U << b->rank;
    found[b->rank] |= 1U << a->rank;
}

static void overlaps_are_those_of_brute_force(void)
{
    int with_overlaps = 0, without = 0;
    for (int number = 0; number < 5000; number++) {
        check_case("%d", number);
        struct shape shape = random_shape(LONGEST);
        struct arena arena = {0};
        struct tensor tensor;
        uint8_t holders[2][MOST_ELEMENTS] = {0};
        unsigned found[MOST_PIECES] = {0}, expected[MOST_PIECES] = {0}, any = 0;
        tensor_init(&tensor, DT_UINT8, &shape);
        for (int rank = 0, count = (int)random_between(2, MOST_PIECES); rank < count; rank++) {
            struct box box = random_box(&shape);
            struct piece *piece = tensor_add_piece(&tensor, &arena, &box, source_of_constant("", DT_UINT8), rank);
            int64_t total = volume(box.size, box.ndim);
            piece->copy = one_in(4);
            if (one_in(2)) {
                piece->flat_start = random_between(0, total);
                piece->flat_count = total = random_between(0, total - piece->flat_start);
            }
            for (int64_t i = 0; i < total; i++)
                holders[piece->copy][plain_place(&shape, &box, piece->flat_start + i)] |= (uint8_t)(1 << rank);
        }
        vec_each (piece, &tensor.pieces) {
            unsigned self = 1U << piece->rank;
            for (int64_t i = 0, count = shape_count(&shape); i < count; i++)
                expected[piece->rank] |= holders[piece->copy][i] & self ? holders[piece->copy][i] & ~self : 0;
            any |= expected[piece->rank];
        }
        layout_find_overlaps(&tensor, note_pair, found);
        CHECK_BYTES(found, expected, sizeof found);
        ++*(any ? &with_overlaps : &without);
        tensor_release(&tensor);
        arena_free(&arena);
    }
    CHECK(with_overlaps > 500 && without > 500);
}

static void count_pair(void *count, struct piece *a, struct piece *b)
{
    (void)a;
    (void)b;
    ++*(int *)count;
}

static int count_overlaps(const struct shape *shape, const struct box *list, size_t length)
{
    struct arena arena = {0};
    struct tensor tensor;
    int count = 0;
    tensor_init(&tensor, DT_UINT8, shape);
    for (size_t i = 0; i < length; i++)
        tensor_add_piece(&tensor, &arena, &list[i], source_of_constant("", DT_UINT8), (int)i);
    layout_find_overlaps(&tensor, count_pair, &count);
    tensor_release(&tensor);
    arena_free(&arena);
    return count;
}

static void a_pinwheel_has_no_straight_cut_and_no_overlap(void)
{
    static const struct box pinwheel[] = {
        {2, {0, 0}, {1, 2}}, {2, {0, 2}, {2, 1}}, {2, {2, 1}, {1, 2}}, {2, {1, 0}, {2, 1}}, {2, {1, 1}, {1, 1}},
    };
    CHECK_INT(count_overlaps(&(struct shape){2, {3, 3}}, pinwheel, COUNT_OF(pinwheel)), 0);
}

static void one_overlap_in_a_large_grid_is_found_alone(void)
{
    struct shape shape = {2, {200, 200}};
    boxes grid = {0};
    for (int64_t i = 0; i < 10000; i++)
        vec_push(&grid, (struct box){2, {i / 100 * 2, i % 100 * 2}, {2, 2}});
    CHECK_INT(count_overlaps(&shape, grid.at, grid.count), 0);
    grid.at[4321].size[1]++;
    random_shuffle(grid.at, grid.count, sizeof *grid.at);
    CHECK_INT(count_overlaps(&shape, grid.at, grid.count), 1);
    vec_free(&grid);
}

/* The sizes add up to the whole, so counting alone would miss the gap. */
static void an_overlap_does_not_hide_a_gap(void)
{
    struct file *file = scratch_file(BYTES("abcd"));
    struct arena arena = {0};
    struct problems problems;
    struct tensor tensor;
    problems_init(&problems);
    tensor_init(&tensor, DT_UINT8, &(struct shape){1, {12}});
    for (int rank = 0; rank < 3; rank++) {
        struct box box = {1, {rank == 2 ? 6 : 4 * rank}, {4}};
        tensor_add_piece(&tensor, &arena, &box, (struct source){.window = window_whole(file)}, rank);
    }
    tensor_survey(&tensor, "tensor", &problems);
    CHECK(tensor.damaged && problems_count(&problems) > 0);
    CHECK_INT(tensor.pieces.count, 1);
    CHECK_INT(tensor.pieces.at[0].rank, 0);
    tensor_release(&tensor);
    problems_free(&problems);
    arena_free(&arena);
    scratch_free(file);
}

const struct test TESTS[] = {
    TEST(a_range_splits_into_boxes_in_order),
    TEST(the_worst_range_fits_the_array),
    TEST(subtraction_leaves_each_other_element_once),
    TEST(chunks_are_those_of_torch),
    TEST(shapes_that_overflow_are_not_sane),
    TEST(overlaps_are_those_of_brute_force),
    TEST(a_pinwheel_has_no_straight_cut_and_no_overlap),
    TEST(one_overlap_in_a_large_grid_is_found_alone),
    TEST(an_overlap_does_not_hide_a_gap),
    {NULL},
};
