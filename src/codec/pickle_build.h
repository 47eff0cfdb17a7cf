/* Makes values in a heap of our own. Items from another heap are copied in.
 *
 * Values, and the text borrowed from them, stay valid until pickle_free. One thread builds a heap, and any number may
 * read it while none is building. A value is stored as its `ref`, and restored as (struct value){heap, ref};
 * (struct value){0} is absent. */
#pragma once

#include "codec/pickle.h"

/* pickle_free frees it. */
struct pickle *pickle_new(void);
/* A heap is position independent: these are its bytes, and the way back. The bytes are trusted. */
const void *pickle_heap_bytes(const struct pickle *heap, size_t *length);
struct pickle *pickle_from_heap_bytes(const void *bytes, size_t length);

struct value value_new_none(struct pickle *heap);
struct value value_new_bool(struct pickle *heap, bool truth);
struct value value_new_int(struct pickle *heap, int64_t number);
struct value value_new_float(struct pickle *heap, double number);
struct value value_new_string(struct pickle *heap, const char *text);
/* Makes a VALUE_STRING, which may then hold NULs, or a VALUE_BYTES. */
struct value value_new_bytes(struct pickle *heap, enum value_kind kind, const void *bytes, size_t length);
struct value value_new_tuple(struct pickle *heap, const struct value *items, size_t count);
struct value value_new_list(struct pickle *heap, const struct value *items, size_t count);
/* Keys and values alternate, so `count` is twice the number of pairs. */
struct value value_new_dict(struct pickle *heap, const struct value *items, size_t count);
/* Makes a container of the class and attributes of `like` (a tuple, a list, an OrderedDict with its _metadata, a
 * defaultdict, a Counter...) with these items. An absent `like` is a plain dict. If `like` is opaque, or no container,
 * the result is `like` itself. */
struct value value_new_like(struct pickle *heap, struct value like, const struct value *items, size_t count);
/* Stands for the entry at a path of the tree, inside a container. */
struct value value_new_reference(struct pickle *heap, const char *path);
/* Stands for something that was saved and cannot be built again. value_obstacle gives `why` for it. */
struct value value_new_opaque(struct pickle *heap, const char *why);

/* Appends to a list or dict that value_new_list or value_new_dict made in this heap. */
void value_append(struct pickle *heap, struct value container, const struct value *items, size_t count);

/* Keeps sharing and cycles. A value of the same heap is returned as it is. */
struct value value_copy(struct pickle *heap, struct value value);
