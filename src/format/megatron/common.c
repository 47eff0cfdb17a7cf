/* The values that every layout saves beside its tensors. */
#include "base/checked.h"
#include "format/megatron/megatron.h"
#include "tensor/region.h"

struct value megatron_arg(struct value args, const char *name)
{
    return value_is_dict(args) ? value_get(args, name) : value_field(args, name);
}

int64_t megatron_size(struct value args, const char *name, int64_t otherwise)
{
    int64_t size = value_int_or(megatron_arg(args, name), 0);
    return size >= 1 && size <= MAX_RANKS ? size : otherwise;
}

static struct value value_of_item(struct saved *saved, const struct item *item)
{
    if (item->tensor) {
        struct region region = region_whole(item->tensor);
        struct error ignored;
        double number;
        if (region_count(&region) != 1 || region_read_number(&region, &number, &ignored) < 0)
            return value_new_opaque(saved->values, "a tensor");
        return dtype_is_float(region.dtype) || !(number > -0x1p62 && number < 0x1p62)
                   ? value_new_float(saved->values, number)
                   : value_new_int(saved->values, (int64_t)number);
    }
    if (!item->first)
        return item->value;
    bool is_list = value_is_sequence(item->container);
    VEC(struct value) members = {0};
    item_each (child, item) {
        struct value member = value_of_item(saved, child);
        if (!is_list)
            vec_push(&members, value_new_string(saved->values, child->name));
        vec_push(&members, member.ref ? member : value_new_opaque(saved->values, "a value that is lost"));
    }
    struct value value = (is_list ? value_new_list : value_new_dict)(saved->values, members.at, members.count);
    vec_free(&members);
    return value;
}

struct value megatron_value(struct saved *saved, const struct item *parent, const char *name)
{
    const struct item *item = saved_find(saved, parent, name);
    return item ? value_of_item(saved, item) : parent ? value_get(parent->value, name) : (struct value){0};
}

void megatron_show_common(struct megatron *megatron, const struct item *common)
{
    static const char *const shown[] = {"args", "iteration", "opt_param_scheduler"};
    struct saved *saved = megatron->saved;
    for (size_t i = 0; i < COUNT_OF(shown); i++) {
        struct value value = megatron_value(saved, common, shown[i]);
        if (value.ref && !saved_find(saved, megatron->root, shown[i]))
            saved_child(saved, megatron->root, shown[i])->value = value;
    }
    megatron->args = megatron_value(saved, megatron->root, "args");
}

void megatron_leave_unnamed(struct megatron *megatron, enum severity severity, const char *why)
{
    megatron->saved->lost_optimizer = true;
    problems_add(megatron->saved->problems, severity,
                 "the optimizer's states have no names, and are under extra/ as they were saved: %s", why);
}

void megatron_free(struct megatron *megatron)
{
    vec_free(&megatron->parameters);
    vec_free(&megatron->groups);
    map_free(&megatron->by_name);
}
