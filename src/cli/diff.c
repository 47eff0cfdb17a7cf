#include <math.h>

#include "audit/compare.h"
#include "base/checked.h"
#include "cli/cli.h"
#include "tensor/region.h"

static const struct column COLUMNS[] = {
    {"path"}, {"status"}, {"max_abs", COLUMN_NUMBER}, {"rel_l2", COLUMN_NUMBER}, {"detail"}};

struct differ {
    struct invocation *call;
    const struct snapshot *a, *b;
    struct selection selection;
    strings paths;
    VEC(struct comparison) comparisons; /* in the order of the paths */
    struct table table;
    int status;
};

static void add_row(struct differ *differ, const char *path, const char *status, const struct comparison *comparison,
                    const char *detail)
{
    struct table *table = &differ->table;
    table_text(table, path, "");
    table_text(table, status, "");
    if (comparison) {
        table_real(table, comparison->largest);
        table_real(table, comparison->distance == 0 ? 0 : sqrt(comparison->distance) / sqrt(comparison->length));
    } else {
        table_text(table, NULL, "");
        table_text(table, NULL, "");
    }
    table_text(table, detail, "");
    if (!text_is(status, "unchanged") && !text_is(status, "close"))
        differ->status = (int)max_i64(differ->status, EXIT_FOUND);
}

static const struct entry *present(const struct snapshot *snapshot, const char *path)
{
    const struct entry *entry = snapshot_find(snapshot, path);
    return entry && entry->origin != ORIGIN_MISSING ? entry : NULL;
}

static bool are_comparable(const struct entry *a, const struct entry *b)
{
    return a && b && a->tensor && b->tensor && shape_equal(&a->tensor->shape, &b->tensor->shape);
}

/* What is under extra/ has the names of its own format, so across formats it is compared only on request. */
static void list_paths(struct differ *differ)
{
    bool extras = differ->selection.globs.count || json_equal(json_object_get(differ->a->catalog->facts, "format"),
                                                              json_object_get(differ->b->catalog->facts, "format"));
    const struct snapshot *sides[] = {differ->a, differ->b};
    for (size_t side = 0; side < COUNT_OF(sides); side++)
        vec_each (entry, &sides[side]->entries)
            if ((*entry)->origin != ORIGIN_MISSING && (extras || (*entry)->role != ROLE_EXTRA) &&
                selection_has(&differ->selection, (*entry)->path) && !(side && present(differ->a, (*entry)->path)))
                vec_push(&differ->paths, (*entry)->path);
    strings_sort(&differ->paths);
    vec_each (path, &differ->paths)
        if (are_comparable(present(differ->a, *path), present(differ->b, *path)))
            vec_push(&differ->comparisons, (struct comparison){present(differ->a, *path), present(differ->b, *path)});
}

static size_t start_of_character(const char *text, size_t at)
{
    while (at && (text[at] & 0xc0) == 0x80)
        at--;
    return at;
}

/* Of a long value, the stretch around where it first differs from the other, which may be NULL. */
static const char *brief(struct arena *arena, const json_t *value, const json_t *other)
{
    enum { LONGEST = 40 };
    struct buffer text = {0}, theirs = {0};
    json_write(&text, value);
    json_write(&theirs, other);
    size_t same = 0;
    while (same < min_u64(text.length, theirs.length) && text.data[same] == theirs.data[same])
        same++;
    size_t first = text.length > LONGEST && same > LONGEST / 2 ? start_of_character(text.data, same - LONGEST / 2) : 0;
    size_t end = start_of_character(buffer_text(&text), min_u64(text.length, first + LONGEST));
    const char *shown = arena_format(arena, "%s%.*s%s", first ? "..." : "", (int)(end - first), text.data + first,
                                     end < text.length ? "..." : "");
    buffer_free(&text);
    buffer_free(&theirs);
    return shown;
}

static bool values_equal(const json_t *a, const json_t *b)
{
    if (json_is_number(a) && json_is_number(b))
        return json_number_value(a) == json_number_value(b);
    bool equal = json_is_array(a) && json_is_array(b) && json_array_size(a) == json_array_size(b);
    for (size_t i = 0; equal && i < json_array_size(a); i++)
        equal = values_equal(json_array_get(a, i), json_array_get(b, i));
    return equal || json_equal(a, b);
}

static void add_values(struct differ *differ, const char *path, const json_t *a, const json_t *b)
{
    struct arena *arena = &differ->call->arena;
    if (!a || !b)
        add_row(differ, path, a ? "removed" : "added", NULL, brief(arena, a ? a : b, NULL));
    else if (!values_equal(a, b))
        add_row(differ, path, "changed", NULL, arena_format(arena, "%s -> %s", brief(arena, a, b), brief(arena, b, a)));
}

static void add_tensors(struct differ *differ, const struct comparison *comparison)
{
    struct arena *arena = &differ->call->arena;
    struct region a = region_whole(comparison->a->tensor), b = region_whole(comparison->b->tensor);
    const char *path = comparison->a->path,
               *detail =
                   a.dtype != b.dtype ? arena_format(arena, "%s -> %s", dtype_name(a.dtype), dtype_name(b.dtype)) : "";
    bool is_scalar = a.tensor->shape.ndim == 0, tolerant = differ->call->rtol > 0 || differ->call->atol > 0;
    double before, after;
    struct error ignored;
    if (comparison->failure) {
        say("%s: %s", path, comparison->failure);
        differ->status = EXIT_TROUBLE;
        return;
    }
    if (is_scalar && comparison->largest != 0 && region_read_number(&a, &before, &ignored) == 0 &&
        region_read_number(&b, &after, &ignored) == 0)
        detail = arena_format(arena, "%.9g -> %.9g", before, after);
    bool recast = a.dtype != b.dtype && !is_scalar && !tolerant; /* a step is an int to some, and a float to others */
    add_row(differ, path,
            comparison->far || recast ? "changed"
            : comparison->bits_differ ? "close"
                                      : "unchanged",
            comparison, detail);
}

static const char *describe(struct arena *arena, const struct entry *entry)
{
    return entry->tensor
               ? arena_format(arena, "%s %s", dtype_name(entry->tensor->dtype), shape_text(&entry->tensor->shape).text)
               : "a value";
}

static void add_entries(struct differ *differ)
{
    struct arena *arena = &differ->call->arena;
    size_t next = 0;
    vec_each (path, &differ->paths) {
        const struct entry *a = present(differ->a, *path), *b = present(differ->b, *path);
        if (are_comparable(a, b) && next < differ->comparisons.count) {
            add_tensors(differ, &differ->comparisons.at[next]);
            free(differ->comparisons.at[next++].failure);
        } else if ((a && a->tensor) || (b && b->tensor)) {
            add_row(differ, *path,
                    !a   ? "added"
                    : !b ? "removed"
                         : "reshaped",
                    NULL,
                    a && b ? arena_format(arena, "%s -> %s", describe(arena, a), describe(arena, b))
                           : describe(arena, a ? a : b));
        } else {
            json_t *before = a ? json_from_text(a->json) : NULL, *after = b ? json_from_text(b->json) : NULL;
            add_values(differ, *path, before, after);
            json_decref(before);
            json_decref(after);
        }
    }
}

static void add_groups(struct differ *differ)
{
    for (size_t g = 0; g < json_array_size(differ->a->groups) || g < json_array_size(differ->b->groups); g++) {
        json_t *a = json_array_get(differ->a->groups, g), *b = json_array_get(differ->b->groups, g),
               *all = json_object(), *unused;
        const char *option;
        json_object_update(all, a);
        json_object_update(all, b);
        json_object_foreach (all, option, unused) {
            const char *path = arena_format(&differ->call->arena, "param_groups/%zu/%s", g, option);
            if (selection_has(&differ->selection, path) && !text_is(option, "param_names"))
                add_values(differ, path, json_object_get(a, option), json_object_get(b, option));
        }
        json_decref(all);
    }
}

static int run(struct invocation *call, struct error *err)
{
    struct opened a, b = {0};
    int rc = open_checkpoint(call, call->operands.at[0], &a, err) < 0 ||
                     open_checkpoint(call, call->operands.at[1], &b, err) < 0
                 ? -1
                 : selection_check(call, 2, a.scene->moment, b.scene->moment, err);
    if (rc == 0) {
        struct differ differ = {call, a.scene->moment, b.scene->moment, .table = {COLUMNS, COUNT_OF(COLUMNS)}};
        struct meter meter;
        selection_make(call, 2, &differ.selection);
        list_paths(&differ);
        meter_start(&meter, "comparing");
        compare(differ.comparisons.at, differ.comparisons.count, (struct tolerance){call->rtol, call->atol},
                &meter.progress);
        meter_stop(&meter);
        add_entries(&differ);
        add_groups(&differ);
        rc = print_table(call, &differ.table, err) < 0 ? -1 : differ.status;
        vec_free(&differ.paths);
        vec_free(&differ.comparisons);
    }
    close_checkpoint(&a);
    close_checkpoint(&b);
    return rc;
}

const struct command COMMAND_DIFF = {
    "diff",
    "A B [GLOB...]",
    2,
    SIZE_MAX,
    TAKES_JSON | TAKES_DIFF,
    run,
    "compare two checkpoints, of any format and world size",
    "Prints a row for each tensor: added, removed, reshaped, changed, close (within the tolerances) or unchanged, with "
    "the\n"
    "largest difference and |B - A| / |A|. Then come the group options that differ. Exits 1 if anything differs.",
    "ckptfs diff run/step-1000 run/step-2000 'model/*'",
};
