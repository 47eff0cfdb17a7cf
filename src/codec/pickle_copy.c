/* A graph of objects may be of any depth, so the copy does not recurse: a value's words are copied as they are, and
 * the refs among them are then replaced one at a time. */
#include "codec/pickle_copy.h"

#include <assert.h>
#include <string.h>

#include "codec/pickle_build.h"
#include "codec/pickle_heap.h"

static bool is_same_in_every_heap(uint32_t ref)
{
    return ref & 1 || ref <= REF_EMPTY_TUPLE;
}

static size_t copy_words(struct copier *copier, const uint32_t *words, size_t count, size_t first_ref)
{
    size_t place = heap_allocate(copier->heap, VALUE_ABSENT, 0, count) >> 1;
    memcpy(copier->heap->words + place, words, count * sizeof *words);
    for (size_t i = first_ref; i < count; i++)
        if (!is_same_in_every_heap(words[i]))
            vec_push(&copier->pending, (uint32_t)(place + i));
    return place;
}

/* Returns the place of the copy. */
static size_t copy_shallow(struct copier *copier, struct value value)
{
    const uint32_t *words = heap_at(value.pickle, value.ref);
    uint32_t count = heap_count(value.pickle, value.ref);
    switch (stored_kind(value)) {
    case VALUE_STRING:
    case VALUE_BYTES:
    case VALUE_BIGINT:
        return copy_words(copier, words, 1 + count / 4 + 1, SIZE_MAX);
    case VALUE_GLOBAL:
    case VALUE_STAND_IN:
        return copy_words(copier, words, GLOBAL_TEXT + count / 4 + 1, SIZE_MAX);
    case VALUE_TUPLE:
        return copy_words(copier, words, 1 + count, 1);
    case VALUE_LIST:
    case VALUE_DICT: {
        size_t place = count ? copy_words(copier, value.pickle->words + words[LIST_PLACE], count, 0) : 0;
        return copy_words(copier, (uint32_t[]){words[0], count, (uint32_t)place}, LIST_WORDS, SIZE_MAX);
    }
    case VALUE_OBJECT:
        return copy_words(copier, words, object_words(count), 1);
    case VALUE_PERSISTENT:
    case VALUE_SIZE:
        return copy_words(copier, words, 2, 1);
    default: /* An INT or a FLOAT. */
        return copy_words(copier, words, 3, SIZE_MAX);
    }
}

static uint32_t copy_once(struct copier *copier, uint32_t ref)
{
    struct value value = {copier->source, ref};
    uint32_t copy = copier->replace ? copier->replace(copier->context, value).ref : REF_ABSENT;
    if (!copy)
        copy = ref_map_get(&copier->copies, ref);
    if (!copy) {
        copy = (uint32_t)copy_shallow(copier, value) << 1;
        ref_map_put(&copier->copies, ref, copy);
    }
    return copy;
}

struct value copier_copy(struct copier *copier, struct value value)
{
    if (value.ref == REF_ABSENT)
        return (struct value){0};
    if (value.pickle == copier->heap || is_same_in_every_heap(value.ref))
        return (struct value){copier->heap, value.ref};
    if (value.pickle != copier->source)
        ref_map_free(&copier->copies);
    copier->source = value.pickle;
    uint32_t copy = copy_once(copier, value.ref);
    while (copier->pending.count) {
        uint32_t place = copier->pending.at[--copier->pending.count];
        uint32_t ref = copy_once(copier, copier->heap->words[place]);
        copier->heap->words[place] = ref;
    }
    return (struct value){copier->heap, copy};
}

static struct value object_like(struct copier *copier, struct value like, struct value items)
{
    uint32_t flags = object_flags(like), words[OBJECT_WORDS + 1] = {flags << KIND_BITS | VALUE_OBJECT};
    for (size_t i = 1; i < object_words(flags); i++) {
        if (i == OBJECT_ITEMS)
            words[i] = items.ref;
        else if (i == OBJECT_ARGUMENTS && flags & OBJECT_ITEMS_ARGUMENT)
            words[i] = value_new_tuple(copier->heap, &items, 1).ref;
        else
            words[i] = copier_copy(copier, value_word(like, i)).ref;
    }
    return (struct value){copier->heap, (uint32_t)copy_words(copier, words, object_words(flags), SIZE_MAX) << 1};
}

static struct value new_call(struct copier *copier, uint32_t flags, struct value object, struct value arguments,
                             struct value items)
{
    uint32_t words[OBJECT_WORDS] = {
        flags << KIND_BITS | VALUE_OBJECT,
        [OBJECT_CALLABLE] = copier_copy(copier, value_word(object, OBJECT_CALLABLE)).ref,
        [OBJECT_ARGUMENTS] = arguments.ref,
        [OBJECT_ITEMS] = items.ref,
    };
    return (struct value){copier->heap, (uint32_t)copy_words(copier, words, OBJECT_WORDS, SIZE_MAX) << 1};
}

struct value copier_attribute_holder(struct copier *copier, struct value object, struct value arguments)
{
    assert(arguments.pickle == copier->heap && value_is_dict(value_at(arguments, value_length(arguments) - 1)));
    return new_call(copier, OBJECT_ATTRIBUTE_HOLDER, object, arguments, value_new_dict(copier->heap, NULL, 0));
}

static struct value with_attributes(struct copier *copier, struct value holder, const struct value *items, size_t count)
{
    struct pickle *heap = copier->heap;
    struct value given = copier_copy(copier, value_arguments(holder)), attributes = value_new_dict(heap, items, count);
    size_t last = value_length(given) - 1;
    struct value kept = value_at(given, last), *arguments = xcalloc(last + 1, sizeof *arguments);
    for (size_t i = 0; i < value_length(kept); i++)
        value_append(heap, attributes, (struct value[]){value_key(kept, i), value_at(kept, i)}, 2);
    for (size_t i = 0; i <= last; i++)
        arguments[i] = i < last ? value_at(given, i) : attributes;
    struct value made = new_call(copier, 0, holder, value_new_tuple(heap, arguments, last + 1), (struct value){0});
    free(arguments);
    return made;
}

struct value copier_like(struct copier *copier, struct value like, const struct value *items, size_t count)
{
    struct pickle *heap = copier->heap;
    switch (stored_kind(like)) {
    case VALUE_ABSENT:
    case VALUE_DICT:
        return value_new_dict(heap, items, count);
    case VALUE_LIST:
        return value_new_list(heap, items, count);
    case VALUE_TUPLE:
        return value_new_tuple(heap, items, count);
    case VALUE_SIZE: {
        uint32_t words[] = {VALUE_SIZE, value_new_tuple(heap, items, count).ref};
        return (struct value){heap, (uint32_t)copy_words(copier, words, 2, SIZE_MAX) << 1};
    }
    default:
        if (count && object_flags(like) & OBJECT_ATTRIBUTE_HOLDER)
            return with_attributes(copier, like, items, count);
        if (!value_is_dict(like) && !value_is_sequence(like))
            return copier_copy(copier, like);
        return object_like(copier, like, copier_like(copier, value_word(like, OBJECT_ITEMS), items, count));
    }
}

void copier_free(struct copier *copier)
{
    ref_map_free(&copier->copies);
    vec_free(&copier->pending);
}
