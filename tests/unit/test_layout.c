/* The patterns of mapping rules, against plain index arithmetic. */
#include "mapping/layout.h"
#include "samples.h"
#include "sharded.h"
#include "tensor/region.h"

enum { MOST_FACTORS = 5, ROUNDS = 300 };

/* A random rule. The factor `cut` is the sum of the parts' lengths and of some padding. */
struct draw {
    int count, cut, parts;
    int64_t length[MOST_FACTORS], part_length[3], padding;
    int order[3][MOST_FACTORS];
};

static void write_pattern(struct buffer *text, const struct draw *draw, const int *order, const char *cut)
{
    buffer_puts(text, " [(");
    for (int k = 0; k < draw->count; k++) {
        buffer_puts(text, k && one_in(2) ? ") (" : " ");
        if (order[k] == draw->cut)
            buffer_puts(text, cut);
        else
            buffer_printf(text, "f%d", order[k]);
    }
    buffer_puts(text, ")]");
}

static void draw_rule(struct draw *draw, struct buffer *text)
{
    static const int IN_ORDER[] = {0, 1, 2, 3, 4};
    *draw = (struct draw){.count = (int)random_between(1, MOST_FACTORS), .parts = (int)random_between(1, 3)};
    draw->cut = (int)random_below((size_t)draw->count);
    buffer_puts(text, "arch drawn\n");
    for (int k = 0; k < draw->count; k++)
        buffer_printf(text, "size f%d = %d\n", k, (int)(draw->length[k] = random_between(1, 4)));
    draw->length[draw->cut] = draw->padding = random_between(0, 2);
    for (int p = 0; p < draw->parts; p++) {
        int64_t length = draw->part_length[p] = random_between(1, 3);
        draw->length[draw->cut] += length;
        buffer_printf(text, "size p%d = %d\n", p, (int)length);
    }
    buffer_puts(text, "own");
    write_pattern(text, draw, IN_ORDER, draw->parts == 1 ? "p0+pad" : draw->parts == 2 ? "p0+p1+pad" : "p0+p1+p2+pad");
    for (int p = 0; p < draw->parts; p++) {
        memcpy(draw->order[p], IN_ORDER, sizeof IN_ORDER);
        random_shuffle(draw->order[p], (size_t)draw->count, sizeof(int));
        buffer_printf(text, "%s part%d", p ? "," : " =", p);
        write_pattern(text, draw, draw->order[p], (char[]){'p', (char)('0' + p), 0});
    }
}

/* The place in the own tensor of one element of a part. */
static int64_t source_of(const struct draw *draw, int part, int64_t position)
{
    int64_t index[MOST_FACTORS] = {0}, place = 0;
    for (int k = draw->count - 1; k >= 0; k--) {
        int factor = draw->order[part][k];
        int64_t length = factor == draw->cut ? draw->part_length[part] : draw->length[factor];
        index[factor] = position % length;
        position /= length;
    }
    for (int p = 0; p < part; p++)
        index[draw->cut] += draw->part_length[p];
    for (int k = 0; k < draw->count; k++)
        place = place * draw->length[k] + index[k];
    return place;
}

static uint32_t *read_all(struct arena *arena, struct tensor *tensor)
{
    uint32_t *values = arena_alloc(arena, (size_t)shape_count(&tensor->shape), sizeof *values);
    struct region whole = region_whole(tensor);
    CHECK_OK(region_read(&whole, tensor->dtype, 0, tensor_bytes(tensor), values, &last_error));
    return values;
}

static struct shape own_shape(const struct draw *draw, const struct pattern *pattern)
{
    struct shape shape = {0};
    for (int k = 0; k < draw->count; k++) {
        if (pattern->factors[k].axis == shape.ndim)
            shape.dim[shape.ndim++] = 1;
        shape.dim[shape.ndim - 1] *= draw->length[k];
    }
    return shape;
}

static void parts_are_cut_and_joined_as_the_patterns_say(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        struct draw draw;
        struct buffer text = {0};
        struct mapping mapping;
        struct layout layout, back;
        struct sharded own;
        struct tensor *parts[3];
        struct shape shapes[3];
        draw_rule(&draw, &text);
        check_case("%s", buffer_text(&text));
        CHECK_OK(mapping_parse(&mapping, &(struct embedded){"drawn", buffer_text(&text)}, &last_error));
        const struct rule *rule = mapping.rules.at;
        struct shape shape = own_shape(&draw, &rule->own.pattern);
        sharded_make(&own, &(struct recipe){.shape = shape, .dtype = DT_INT32, .depth = 1, .copies = 1});
        CHECK_OK(layout_solve(&layout, rule, (struct sizes){&mapping}, &shape, NULL, &last_error));
        CHECK_INT(layout_padding(&layout), draw.padding);
        uint32_t *unpadded = arena_alloc(&own.arena, (size_t)shape_count(&shape), sizeof *unpadded);
        for (int p = 0; p < draw.parts; p++) {
            parts[p] = layout_cut(&layout, &own.arena, &own.tensor, (size_t)p);
            shapes[p] = parts[p]->shape;
            const uint32_t *values = read_all(&own.arena, parts[p]);
            for (int64_t i = 0; i < shape_count(&shapes[p]); i++) {
                CHECK_BYTES(&values[i], own.values + 4 * source_of(&draw, p, i), 4);
                unpadded[source_of(&draw, p, i)] = values[i];
            }
        }
        CHECK_OK(layout_solve(&back, rule, (struct sizes){&mapping}, &shape, shapes, &last_error));
        CHECK_BYTES(read_all(&own.arena, layout_join(&back, &own.arena, parts)), unpadded, tensor_bytes(&own.tensor));
        CHECK_OK(layout_solve(&back, rule, (struct sizes){&mapping}, NULL, shapes, &last_error));
        CHECK_INT(layout_padding(&back), 0);
        sharded_free(&own);
        mapping_free(&mapping);
        buffer_free(&text);
    }
}

const struct test TESTS[] = {
    TEST(parts_are_cut_and_joined_as_the_patterns_say),
    {0},
};
