/* Older releases save no param_shapes for a model with experts. But each rank's param_slice_mappings names the
 * fragments of parameters in its partitions, in order, and the weights have the shapes. */
#include "base/checked.h"
#include "format/deepspeed/deepspeed.h"

int ds_read_fragments(struct ds *ds, struct ds_slice *slice, struct value mappings, struct unfolder *unfolder,
                      struct error *err)
{
    for (size_t b = 0; b < min_u64(value_length(mappings), slice->buffers.count); b++) {
        struct ds_buffer *buffer = &slice->buffers.at[b];
        struct value table = value_at(mappings, b);
        for (size_t i = 0; buffer->partitions && !buffer->parameters.count && i < value_length(table); i++) {
            const char *name = value_string(value_key(table, i));
            struct ds_fragment fragment = {.start = value_int_or(value_field(value_at(table, i), "start"), -1),
                                           .count = value_int_or(value_field(value_at(table, i), "numel"), -1)};
            if (!name || strlen(name) > MAX_KEY_BYTES || fragment.start < 0 || fragment.count < 0 ||
                fragment.count > MAX_TENSOR_BYTES)
                return fail_file(err, EINVAL, unfolder->walk.name, "its param_slice_mappings are damaged");
            if (pickle_walk_step(&unfolder->walk, 4 + strlen(name) / 16, 0, err) < 0)
                return -1;
            fragment.name = arena_strdup(&ds->saved->arena, name);
            vec_push(&buffer->fragments, fragment);
        }
    }
    return 0;
}

/* Takes the fragments in the order of the ranks, where each parameter first appears in the order of the buffer. A
 * rank's experts have the numbers of the first rank's, and so their shapes. Returns false unless the fragments follow
 * one another and add up to the weights, as often as there are ranks with experts of their own. */
static bool list_parameters(struct ds *ds, const struct ds_slice *slice, struct ds_buffer *buffer, struct map *listed)
{
    int64_t next = 0, held = 0, total = 0, expected;
    vec_each (fragment, &buffer->fragments) {
        const struct item *weight = saved_find(ds->saved, ds_model(ds, slice->part), fragment->name);
        if (!weight || !weight->tensor || (fragment->start && fragment->start != next) ||
            (held += fragment->count) > MAX_TENSOR_BYTES)
            return false;
        next = fragment->start + fragment->count;
        if (map_get(listed, fragment->name))
            continue;
        map_put(listed, fragment->name, fragment);
        vec_push(&buffer->parameters, (struct ds_parameter){.name = fragment->name, .shape = weight->tensor->shape});
        if ((total += shape_count(&weight->tensor->shape)) > MAX_TENSOR_BYTES)
            return false;
    }
    return checked_mul(total, slice->ranks / buffer->partitions, &expected) && held == expected;
}

void ds_list_by_fragments(struct ds *ds, struct ds_slice *slice)
{
    vec_each (buffer, &slice->buffers) {
        struct map listed = {0};
        if (buffer->fragments.count && !list_parameters(ds, slice, buffer, &listed))
            buffer->parameters.count = 0;
        map_free(&listed);
    }
}
