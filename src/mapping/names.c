#include "mapping/names.h"

enum { MOST_DIGITS = 9 };

static const int64_t *number_of(const struct binding *binding, const char *placeholder)
{
    for (size_t i = 0; i < binding->count; i++)
        if (strncmp(binding->at[i].placeholder, placeholder, strcspn(placeholder, "}") + 1) == 0)
            return &binding->at[i].number;
    return NULL;
}

static void bind_number(struct binding *binding, const char *placeholder, int64_t number)
{
    binding->at[binding->count].placeholder = placeholder;
    binding->at[binding->count++].number = number;
}

bool name_placeholders(const char *pattern, struct binding *binding)
{
    binding->count = 0;
    for (const char *at = pattern; (at = strpbrk(at, "{}"));) {
        size_t length = strspn(at + 1, "abcdefghijklmnopqrstuvwxyz_");
        if (*at == '}' || !length || at[length + 1] != '}' || binding->count == MOST_PLACEHOLDERS ||
            number_of(binding, at))
            return false;
        bind_number(binding, at, 0);
        at += length + 2;
    }
    return true;
}

bool name_is_bound(const char *pattern, const struct binding *binding)
{
    for (const char *at = pattern; (at = strchr(at, '{')); at++)
        if (!number_of(binding, at))
            return false;
    return true;
}

/* Returns what follows the match at the start of the name, or NULL. A number with a leading zero does not match, since
 * it would not be written back the same. */
static const char *match_start(const char *pattern, const char *name, struct binding *binding)
{
    binding->count = 0;
    for (; *pattern; pattern++) {
        if (*pattern != '{') {
            if (*pattern != *name++)
                return NULL;
            continue;
        }
        size_t digits = strspn(name, "0123456789");
        if (!digits || digits > MOST_DIGITS || (digits > 1 && *name == '0'))
            return NULL;
        bind_number(binding, pattern, strtol(name, NULL, 10));
        pattern += strcspn(pattern, "}");
        name += digits;
    }
    return name;
}

bool name_matches(const char *pattern, const char *name, struct binding *binding)
{
    return text_is(match_start(pattern, name, binding), "");
}

const char *name_fill(struct arena *arena, const char *pattern, const struct binding *binding)
{
    struct buffer name = {0};
    for (const char *at = pattern; *at; at++) {
        const int64_t *number = *at == '{' ? number_of(binding, at) : NULL;
        if (number) {
            buffer_int(&name, *number);
            at += strcspn(at, "}");
        } else {
            buffer_char(&name, *at);
        }
    }
    const char *kept = arena_strdup(arena, buffer_text(&name));
    buffer_free(&name);
    return kept;
}

const char *name_replace(struct arena *arena, const char *name, const char *from, const char *to,
                         struct binding *binding)
{
    struct binding found;
    for (const char *at = name; *at; at++) {
        const char *rest = at == name || at[-1] == '.' ? match_start(from, at, &found) : NULL;
        if (!rest || (*rest && *rest != '.'))
            continue;
        *binding = found.count ? found : *binding;
        return arena_format(arena, "%.*s%s%s", (int)(at - name), name, name_fill(arena, to, binding), rest);
    }
    return NULL;
}
