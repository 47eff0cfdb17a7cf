#include "audit/diff.h"

#include <assert.h>

#include "base/checked.h"
#include "codec/pickle_build.h"
#include "codec/pickle_json.h"
#include "model/groups.h"
#include "tensor/region.h"

struct differ {
    const struct model *a, *b;
    const strings *globs;
    struct tolerance tolerance;
    bool same_format;
    struct differences *out;
    struct arena *arena;
};

/* The entry of each model at one path; either may be NULL. */
struct pair {
    const struct entry *a, *b;
};

typedef VEC(struct pair) pairs;

static void add_row(struct differ *differ, const char *path, enum difference_status status, const char *detail)
{
    vec_push(&differ->out->list, (struct difference){.path = path, .status = status, .detail = detail});
}

static bool is_selected(const struct differ *differ, const char *path)
{
    return !differ->globs->count || globs_match(differ->globs, path);
}

static const struct entry *unless_missing(const struct entry *entry)
{
    return entry && entry->origin != ORIGIN_MISSING ? entry : NULL;
}

static const char *path_of(const struct pair *pair)
{
    assert(pair->a || pair->b);
    return (pair->a ? pair->a : pair->b)->path;
}

static int compare_pairs(const void *a, const void *b)
{
    return text_compare_natural(path_of(a), path_of(b));
}

/* A former name also finds an entry, but here only the present one counts. */
static const struct entry *entry_at(const struct model *model, const char *path)
{
    const struct entry *entry = unless_missing(model_find(model, path));
    return entry && text_is(entry->path, path) ? entry : NULL;
}

/* What is under extra/ has the names of its own format, so across formats it is compared only on request. */
static void find_pairs(const struct differ *differ, pairs *found)
{
    entry_list entries = {0};
    model_entries(differ->a, &entries);
    size_t of_a = entries.count;
    model_entries(differ->b, &entries);
    for (size_t i = 0; i < entries.count; i++) {
        const struct entry *entry = unless_missing(entries.at[i]);
        if (!entry || !is_selected(differ, entry->path) ||
            (entry->role == ROLE_EXTRA && !differ->same_format && !differ->globs->count))
            continue;
        if (i < of_a)
            vec_push(found, (struct pair){.a = entry, .b = entry_at(differ->b, entry->path)});
        else if (!entry_at(differ->a, entry->path))
            vec_push(found, (struct pair){.b = entry});
    }
    vec_sort(found, compare_pairs);
    vec_free(&entries);
}

static bool are_comparable(const struct pair *pair)
{
    return pair->a && pair->b && pair->a->tensor && pair->b->tensor &&
           shape_equal(&pair->a->tensor->shape, &pair->b->tensor->shape);
}

static size_t start_of_character(const char *text, size_t at)
{
    while (at && (text[at] & 0xc0) == 0x80)
        at--;
    return at;
}

/* Of a long text, the stretch around the place where it first differs from the other. */
static const char *brief(struct arena *arena, const char *text, const char *other)
{
    enum { LONGEST = 40 };
    size_t same = 0, length = strlen(text);
    while (text[same] && text[same] == other[same])
        same++;
    size_t first = length > LONGEST && same > LONGEST / 2 ? start_of_character(text, same - LONGEST / 2) : 0;
    size_t end = start_of_character(text, min_u64(length, first + LONGEST));
    return arena_format(arena, "%s%.*s%s", first ? "..." : "", (int)(end - first), text + first,
                        end < length ? "..." : "");
}

static const char *value_text(struct arena *arena, struct value value, bool as_python)
{
    struct buffer text = {0};
    json_t *shown = as_python ? NULL : value_to_json(value);
    if (as_python)
        value_repr(&text, value);
    else
        json_write(&text, shown);
    const char *kept = arena_strdup(arena, buffer_text(&text));
    json_decref(shown);
    buffer_free(&text);
    return kept;
}

/* Values are shown as JSON, unless that hides what differs, as it does between a tuple and a list. */
static void add_values(struct differ *differ, const char *path, struct value a, struct value b)
{
    struct arena *arena = differ->arena;
    bool has_a = value_kind(a) != VALUE_ABSENT, has_b = value_kind(b) != VALUE_ABSENT;
    if (!has_a || !has_b) {
        add_row(differ, path, has_a ? DIFF_REMOVED : DIFF_ADDED,
                brief(arena, value_text(arena, has_a ? a : b, false), ""));
        return;
    }
    if (value_equal(a, b))
        return;
    bool as_python = text_is(value_text(arena, a, false), value_text(arena, b, false));
    const char *before = value_text(arena, a, as_python), *after = value_text(arena, b, as_python);
    add_row(differ, path, DIFF_CHANGED,
            arena_format(arena, "%s -> %s", brief(arena, before, after), brief(arena, after, before)));
}

static void add_tensors(struct differ *differ, const struct comparison *comparison)
{
    struct region a = region_whole(comparison->a->tensor), b = region_whole(comparison->b->tensor);
    struct difference row = {.path = comparison->a->path, .comparison = comparison, .detail = ""};
    bool is_scalar = a.tensor->shape.ndim == 0,
         is_tolerant = differ->tolerance.relative > 0 || differ->tolerance.absolute > 0;
    double before, after;
    struct error ignored;
    if (comparison->failure) {
        add_row(differ, row.path, DIFF_UNREADABLE, comparison->failure);
        return;
    }
    if (is_scalar && comparison->largest != 0 && region_read_number(&a, &before, &ignored) == 0 &&
        region_read_number(&b, &after, &ignored) == 0)
        row.detail = arena_format(differ->arena, "%.9g -> %.9g", before, after);
    else if (a.dtype != b.dtype)
        row.detail = arena_format(differ->arena, "%s -> %s", dtype_name(a.dtype), dtype_name(b.dtype));
    /* A step is an int to some optimizers and a float to others, so a scalar's dtype does not count. */
    bool is_recast = a.dtype != b.dtype && !is_scalar && !is_tolerant;
    row.status = comparison->far || is_recast ? DIFF_CHANGED : comparison->bits_differ ? DIFF_CLOSE : DIFF_UNCHANGED;
    vec_push(&differ->out->list, row);
}

static const char *describe(struct arena *arena, const struct entry *entry)
{
    if (!entry->tensor)
        return "a value";
    return arena_format(arena, "%s %s", dtype_name(entry->tensor->dtype), shape_text(&entry->tensor->shape).text);
}

static void add_unlike(struct differ *differ, const struct pair *pair)
{
    const struct entry *a = pair->a, *b = pair->b;
    struct arena *arena = differ->arena;
    if (!(a && a->tensor) && !(b && b->tensor))
        add_values(differ, path_of(pair), a ? a->value : (struct value){0}, b ? b->value : (struct value){0});
    else if (a && b)
        add_row(differ, a->path, DIFF_RESHAPED,
                arena_format(arena, "%s -> %s", describe(arena, a), describe(arena, b)));
    else
        add_row(differ, path_of(pair), a ? DIFF_REMOVED : DIFF_ADDED, describe(arena, a ? a : b));
}

/* One framework keeps `betas` as a tuple and another as a list, and across formats that is no difference. */
static struct value comparable_option(const struct differ *differ, struct value option, struct pickle *heap)
{
    if (differ->same_format || value_kind(option) != VALUE_TUPLE)
        return option;
    struct value list = value_new_list(heap, NULL, 0);
    for (size_t i = 0; i < value_length(option); i++)
        value_append(heap, list, (struct value[]){value_at(option, i)}, 1);
    return list;
}

static void add_options(struct differ *differ, size_t group, struct value a, struct value b, struct pickle *heap)
{
    for (size_t i = 0; i < value_length(a) + value_length(b); i++) {
        bool is_of_a = i < value_length(a);
        const char *option = value_string(is_of_a ? value_key(a, i) : value_key(b, i - value_length(a)));
        if (!option || text_is(option, "param_names") || (!is_of_a && group_has_option(a, option)))
            continue;
        const char *path = arena_format(differ->arena, "param_groups/%zu/%s", group, option);
        if (is_selected(differ, path))
            add_values(differ, path, comparable_option(differ, value_get(a, option), heap),
                       comparable_option(differ, value_get(b, option), heap));
    }
}

void diff_models(const struct model *a, const struct model *b, const strings *globs, struct tolerance tolerance,
                 struct progress *progress, struct differences *differences)
{
    struct differ differ = {.a = a,
                            .b = b,
                            .globs = globs,
                            .tolerance = tolerance,
                            .same_format = text_is(a->from->traits.format, b->from->traits.format),
                            .out = differences,
                            .arena = &differences->arena};
    pairs found = {0};
    *differences = (struct differences){0};
    find_pairs(&differ, &found);
    vec_each (pair, &found)
        if (are_comparable(pair))
            vec_push(&differences->comparisons, (struct comparison){.a = pair->a, .b = pair->b});
    compare(differences->comparisons.at, differences->comparisons.count, tolerance, progress);
    size_t next = 0;
    vec_each (pair, &found) {
        if (are_comparable(pair) && next < differences->comparisons.count)
            add_tensors(&differ, &differences->comparisons.at[next++]);
        else
            add_unlike(&differ, pair);
    }
    struct pickle *heap = pickle_new();
    struct value ours = groups_value(a, heap), theirs = groups_value(b, heap);
    for (size_t g = 0; g < a->groups.count || g < b->groups.count; g++)
        add_options(&differ, g, value_at(ours, g), value_at(theirs, g), heap);
    pickle_free(heap);
    vec_free(&found);
}

void differences_free(struct differences *differences)
{
    vec_each (comparison, &differences->comparisons)
        free(comparison->failure);
    vec_free(&differences->comparisons);
    vec_free(&differences->list);
    arena_free(&differences->arena);
}
