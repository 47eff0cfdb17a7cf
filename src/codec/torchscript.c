/* The class __torch__.a.b.C is declared in <folder>/code/__torch__/a/b.py, which torch prints in one fixed form:
 *
 *   class C(Module):
 *     __parameters__ = ["weight", "bias", ]
 *     __buffers__ = []
 *
 * save->scripted holds the name of each source that has been read, the name of each module's class, and within the
 * scope of that name, its weights. */
#include "codec/torchscript.h"

#include "base/text.h"

static const char ROOT[] = "__torch__";

static void add_weights(struct torchsave *save, const char *class, char *list)
{
    for (const char *name; strsep(&list, "\"") && (name = strsep(&list, "\"")) && list;)
        map_put_in(&save->scripted, class, arena_strdup(&save->arena, name), class);
}

static void read_declarations(struct torchsave *save, const char *module, char *text)
{
    const char *class = NULL;
    for (char *line; (line = strsep(&text, "\n"));) {
        const char *declared = text_after(line, "class "), *base = declared ? strchr(declared, '(') : NULL;
        if (declared)
            class = NULL;
        if (text_is(base, "(Module):")) {
            class = arena_format(&save->arena, "%s.%.*s", module, (int)(base - declared), declared);
            map_put(&save->scripted, class, class);
        }
        if (class && (text_after(line, "  __parameters__ = [") || text_after(line, "  __buffers__ = [")))
            add_weights(save, class, line);
    }
}

/* A source that cannot be read declares nothing, and its objects are then shown as any others are. */
static void read_source(struct torchsave *save, const char *module, const char *name)
{
    struct zip_entry *entry = zip_find(&save->zip, name);
    struct packed packed;
    struct window plain;
    struct error ignored;
    if (!entry || entry->size > MAX_TEXT_BYTES - save->scripted_bytes)
        return;
    save->scripted_bytes += entry->size;
    if (zip_locate(&save->zip, entry, &packed, &ignored) < 0 || unpack_acquire(&packed, &plain, &ignored) < 0)
        return;
    struct buffer text = {0};
    if (window_read_text(plain, &text, &ignored) == 0)
        read_declarations(save, module, buffer_text(&text));
    buffer_free(&text);
    unpack_release(plain);
}

/* Returns the scope of the class's weights, or NULL if it is no module. */
static const void *declaration_of(struct torchsave *save, struct value value)
{
    const char *class = value_class(value);
    if (!save->folder || !text_after(text_after(class, ROOT), ".") || !value_is_dict(value_state(value)))
        return NULL;
    char *module = xstrndup(class, (size_t)(strrchr(class, '.') - class));
    char *name = xformat("%s/code/%s.py", save->folder, module);
    for (char *at = name + strlen(save->folder), *end = strrchr(name, '.'); at < end; at++)
        *at = *at == '.' ? '/' : *at;
    if (!map_get_in(&save->scripted, ROOT, name)) {
        map_put_in(&save->scripted, ROOT, arena_strdup(&save->arena, name), ROOT);
        read_source(save, module, name);
    }
    free(name);
    free(module);
    return map_get(&save->scripted, class);
}

bool torchscript_is_module(struct torchsave *save, struct value value)
{
    return declaration_of(save, value);
}

bool torchscript_is_weight(struct torchsave *save, struct value module, const char *attribute)
{
    const void *scope = declaration_of(save, module);
    return scope && map_get_in(&save->scripted, scope, attribute);
}
