/* Two graphs are equal if no path through both leads to a difference. So a pair counts as equal while it is being
 * compared, which ends cycles, and stays so unless a difference turns up. */
#include "codec/pickle_equal.h"

#include <math.h>
#include <xxhash.h>

#include "base/checked.h"
#include "base/limits.h"
#include "base/text.h"
#include "codec/pickle_heap.h"

enum { STEPS_PER_WORD = 16, HASHED_ITEMS = 8, HASHED_LEVELS = 3, BYTES_PER_STEP = 64 };

static bool equal(struct comparer *comparer, struct value a, struct value b, int depth);

static bool bytes_equal(struct value a, struct value b)
{
    size_t our_length, their_length;
    const char *ours = value_bytes(a, &our_length), *theirs = value_bytes(b, &their_length);
    return our_length == their_length && memcmp(ours, theirs, our_length) == 0;
}

/* A NumPy uint64 past the range of an int64 is an int of nine bytes. */
static bool big_numbers_equal(struct value a, struct number ours, struct value b, struct number theirs)
{
    if (ours.numpy && theirs.numpy)
        return ours.whole == theirs.whole;
    if (!ours.numpy && !theirs.numpy)
        return bytes_equal(a, b);
    size_t length;
    const char *bytes = value_bytes(ours.numpy ? b : a, &length);
    return length == 9 && bytes[8] == 0 && load_le_signed(bytes, 8) == (ours.numpy ? ours.whole : theirs.whole);
}

static bool numbers_equal(struct value a, struct number ours, struct value b, struct number theirs)
{
    if (!ours.kind || !theirs.kind || (ours.kind == VALUE_BOOL) != (theirs.kind == VALUE_BOOL))
        return false;
    if (ours.kind == VALUE_FLOAT || theirs.kind == VALUE_FLOAT)
        return ours.exact && theirs.exact && (ours.real == theirs.real || (isnan(ours.real) && isnan(theirs.real)));
    if (ours.kind != theirs.kind)
        return false;
    return ours.kind == VALUE_BIGINT ? big_numbers_equal(a, ours, b, theirs) : ours.whole == theirs.whole;
}

static bool globals_equal(struct value a, struct value b)
{
    const char *our_prefix, *their_prefix;
    const char *ours = global_canonical(value_global(a), &our_prefix);
    const char *theirs = global_canonical(value_global(b), &their_prefix);
    return text_is(our_prefix, their_prefix) && text_is(ours, theirs);
}

/* Equal values have equal hashes. */
static uint64_t hash_of(struct comparer *comparer, struct value value, int levels)
{
    struct number number = number_of_value(value);
    if (number.kind)
        return isnan(number.real) || number.real == 0 ? 0 : XXH3_64bits(&number.real, sizeof number.real);
    size_t length;
    const char *bytes = stored_kind(value) == VALUE_OBJECT ? NULL : value_bytes(value, &length);
    comparer->steps += 1 + (bytes ? length / BYTES_PER_STEP : 0);
    if (bytes)
        return XXH3_64bits(bytes, length);
    if (levels && stored_kind(value) == VALUE_OBJECT && !(object_flags(value) & OBJECT_ITEMS_ARGUMENT))
        return hash_of(comparer, value_arguments(value), levels - 1);
    uint64_t hash = stored_kind(value);
    for (size_t i = 0; levels && stored_kind(value) == VALUE_TUPLE && i < min_u64(value_length(value), HASHED_ITEMS);
         i++)
        hash = hash * 1000003 + hash_of(comparer, value_at(value, i), levels - 1);
    return hash;
}

struct hashed {
    uint64_t hash;
    size_t index;
};

static int compare_hashed(const void *a, const void *b)
{
    const struct hashed *ours = a, *theirs = b;
    if (ours->hash != theirs->hash)
        return ours->hash < theirs->hash ? -1 : 1;
    return compare_i64((int64_t)ours->index, (int64_t)theirs->index);
}

static struct hashed *sorted_members(struct comparer *comparer, struct value value, size_t first, size_t count)
{
    struct hashed *members = xcalloc(count, sizeof *members);
    for (size_t i = 0, index = first; i < count; i++, index++) {
        struct value key = value_is_dict(value) ? value_key(value, index) : value_at(value, index);
        members[i] = (struct hashed){.hash = hash_of(comparer, key, HASHED_LEVELS), .index = index};
    }
    qsort(members, count, sizeof *members, compare_hashed);
    return members;
}

static bool members_equal(struct comparer *comparer, struct value a, size_t i, struct value b, size_t k, int depth)
{
    return equal(comparer, value_key(a, i), value_key(b, k), depth) &&
           equal(comparer, value_at(a, i), value_at(b, k), depth);
}

/* Matches the members from `first` on in any order. */
static bool rest_equal(struct comparer *comparer, struct value a, struct value b, size_t first, int depth)
{
    size_t count = value_length(a) - first;
    struct hashed *ours = sorted_members(comparer, a, first, count),
                  *theirs = sorted_members(comparer, b, first, count);
    bool found = true;
    for (size_t i = 0; found && i < count; i++) {
        found = false;
        for (size_t k = i; !found && k < count && theirs[k].hash == ours[i].hash; k++) {
            found = members_equal(comparer, a, ours[i].index, b, theirs[k].index, depth);
            if (found)
                theirs[k] = theirs[i];
        }
    }
    free(ours);
    free(theirs);
    return found;
}

static bool items_equal(struct comparer *comparer, struct value a, struct value b, bool any_order, int depth)
{
    size_t count = value_length(a);
    if (count != value_length(b) || (count && value_is_dict(a) != value_is_dict(b)))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (members_equal(comparer, a, i, b, i, depth))
            continue;
        bool keys_differ = value_is_dict(a) && !equal(comparer, value_key(a, i), value_key(b, i), depth);
        return (any_order || keys_differ) && comparer->steps <= comparer->most_steps &&
               rest_equal(comparer, a, b, i, depth);
    }
    return true;
}

static bool objects_equal(struct comparer *comparer, struct value a, struct value b, int depth)
{
    uint32_t flags = object_flags(a);
    struct value class = value_word(a, OBJECT_CALLABLE), items = value_word(a, OBJECT_ITEMS);
    if ((flags | OBJECT_PLAIN) != (object_flags(b) | OBJECT_PLAIN))
        return false;
    for (size_t word = OBJECT_CALLABLE; word < object_words(flags); word++) {
        bool is_items = word == OBJECT_ITEMS || (word == OBJECT_ARGUMENTS && flags & OBJECT_ITEMS_ARGUMENT);
        if (!is_items && !equal(comparer, value_word(a, word), value_word(b, word), depth))
            return false;
    }
    if (flags & OBJECT_ITEMS_ARGUMENT &&
        (!kind_has_parts(stored_kind(items)) || !kind_has_parts(stored_kind(value_word(b, OBJECT_ITEMS)))))
        return equal(comparer, items, value_word(b, OBJECT_ITEMS), depth);
    return items_equal(comparer, a, b, global_is(class, "builtins.set") || global_is(class, "builtins.frozenset"),
                       depth);
}

static bool contents_equal(struct comparer *comparer, struct value a, struct value b, int depth)
{
    switch (stored_kind(a)) {
    case VALUE_OBJECT:
        return objects_equal(comparer, a, b, depth);
    case VALUE_PERSISTENT:
    case VALUE_SIZE:
        return equal(comparer, value_word(a, 1), value_word(b, 1), depth);
    default:
        return items_equal(comparer, a, b, false, depth);
    }
}

static bool containers_equal(struct comparer *comparer, struct value a, struct value b, int depth)
{
    uint64_t pair = (uint64_t)a.ref << 32 | b.ref | (a.pickle == b.pickle);
    if (ref_map_get(&comparer->equal, pair))
        return true;
    size_t before = comparer->assumed.count;
    ref_map_put(&comparer->equal, pair, true);
    vec_push(&comparer->assumed, pair);
    if (contents_equal(comparer, a, b, depth + 1))
        return true;
    while (comparer->assumed.count > before)
        ref_map_put(&comparer->equal, comparer->assumed.at[--comparer->assumed.count], false);
    return false;
}

static bool equal(struct comparer *comparer, struct value a, struct value b, int depth)
{
    if (a.ref == b.ref && (a.pickle == b.pickle || a.ref & 1 || a.ref <= REF_EMPTY_TUPLE))
        return true;
    size_t length;
    value_bytes(a, &length);
    comparer->steps += 1 + length / BYTES_PER_STEP;
    if (comparer->steps > comparer->most_steps || depth > DEEPEST_GRAPH)
        return false;
    struct number ours = number_of_value(a), theirs = number_of_value(b);
    if (ours.kind || theirs.kind)
        return numbers_equal(a, ours, b, theirs);
    if (stored_kind(a) != stored_kind(b))
        return false;
    switch (stored_kind(a)) {
    case VALUE_STRING:
    case VALUE_BYTES:
        return bytes_equal(a, b);
    case VALUE_GLOBAL:
        return globals_equal(a, b);
    case VALUE_STAND_IN:
        return stand_in_kind(a) == stand_in_kind(b) && text_is(stand_in_text(a), stand_in_text(b));
    default:
        return containers_equal(comparer, a, b, depth);
    }
}

bool comparer_equal(struct comparer *comparer, struct value a, struct value b)
{
    if (a.ref == REF_ABSENT || b.ref == REF_ABSENT)
        return a.ref == b.ref;
    comparer->most_steps = 4 * MAX_EXPANSION + STEPS_PER_WORD * (uint64_t)(a.pickle->used + b.pickle->used);
    return equal(comparer, a, b, 0);
}

void comparer_free(struct comparer *comparer)
{
    ref_map_free(&comparer->equal);
    vec_free(&comparer->assumed);
}

bool value_equal(struct value a, struct value b)
{
    struct comparer comparer = {0};
    bool same = comparer_equal(&comparer, a, b);
    comparer_free(&comparer);
    return same;
}
