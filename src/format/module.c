#include "format/module.h"

#include "base/checked.h"
#include "codec/torchscript.h"

struct table {
    const char *field;   /* of a pickled module; NULL for a scripted one, whose state is its one table */
    const char *unsaved; /* the field that lists the members which state_dict() leaves out */
};

static const struct table PICKLED[] = {
    {.field = "_parameters"}, {.field = "_buffers", .unsaved = "_non_persistent_buffers_set"}, {.field = "_modules"}};
static const struct table SCRIPTED = {0};

static bool is_pickled_module(struct value value)
{
    return value_is_dict(value_field(value, "_modules")) && value_is_dict(value_field(value, "_parameters"));
}

bool module_is(struct unfolder *unfolder, struct value value)
{
    return is_pickled_module(value) || torchscript_is_module(unfolder->save, value);
}

static bool is_in_state_dict(struct unfolder *unfolder, struct value module, const struct table *table, const char *key)
{
    if (!table->field)
        return torchscript_is_weight(unfolder->save, module, key);
    struct value unsaved = table->unsaved ? value_field(module, table->unsaved) : (struct value){0};
    for (size_t i = 0; i < value_length(unsaved); i++)
        if (text_is(value_string(value_at(unsaved, i)), key))
            return false;
    return true;
}

/* A scripted object that is no module may be a layer's packed weights, which nothing else records. */
static int unfold_attribute(struct unfolder *unfolder, struct value member, const char *name, struct item *item,
                            int depth, struct error *err)
{
    struct saved *saved = unfolder->saved;
    if (!unfolder_holds_tensor(unfolder, member, depth))
        return 0;
    if (!text_after(value_class(member), "__torch__."))
        return unfold_child(unfolder, member, saved_child(saved, item, MODULE_ATTRIBUTES), name, depth, err);
    if (unfold_child(unfolder, member, item, name, depth, err) < 0)
        return -1;
    saved_note_not_dense(saved, saved_child(saved, item, name), value_class(member));
    return 0;
}

static int unfold_below(struct unfolder *unfolder, struct value module, const char *prefix, struct item *item,
                        int depth, struct error *err);

static int unfold_table(struct unfolder *unfolder, struct value module, const struct table *table, const char *prefix,
                        struct item *item, int depth, struct error *err)
{
    struct value members = table->field ? value_field(module, table->field) : value_state(module);
    size_t searched = table->unsaved ? value_length(value_field(module, table->unsaved)) : 0;
    for (size_t i = 0; i < value_length(members); i++) {
        const char *key = value_string(value_key(members, i));
        struct value member = value_at(members, i);
        if (pickle_walk_step(&unfolder->walk, 1 + (searched + strlen(prefix) + (key ? strlen(key) : 0)) / 16, depth,
                             err) < 0)
            return -1;
        if (!key || !value_is_set(member))
            continue;
        bool is_module = module_is(unfolder, member);
        char *name = xformat("%s%s%s", prefix, key, is_module ? "." : "");
        int rc;
        if (is_module)
            rc = unfold_below(unfolder, member, name, item, depth + 1, err);
        else if (is_in_state_dict(unfolder, module, table, key))
            rc = unfold_child(unfolder, member, item, name, depth, err);
        else
            rc = unfold_attribute(unfolder, member, name, item, depth, err);
        free(name);
        if (rc < 0)
            return -1;
    }
    return 0;
}

static int unfold_below(struct unfolder *unfolder, struct value module, const char *prefix, struct item *item,
                        int depth, struct error *err)
{
    if (!is_pickled_module(module))
        return unfold_table(unfolder, module, &SCRIPTED, prefix, item, depth, err);
    for (size_t t = 0; t < COUNT_OF(PICKLED); t++)
        if (unfold_table(unfolder, module, &PICKLED[t], prefix, item, depth, err) < 0)
            return -1;
    return 0;
}

int module_unfold(struct unfolder *unfolder, struct value module, struct item *item, int depth, struct error *err)
{
    return unfold_below(unfolder, module, "", item, depth, err);
}
