#include "format/deepspeed/experts.h"

#include <inttypes.h>

#include "base/text.h"

static const char EXPERTS[] = "deepspeed_experts.", DIGITS[] = "0123456789";

const char *expert_number(const char *name, int64_t *number)
{
    const char *at = text_after(strstr(name, EXPERTS), EXPERTS);
    size_t digits = at ? strspn(at, DIGITS) : 0;
    *number = digits && digits < 7 ? strtoll(at, NULL, 10) : -1;
    return *number < 0 ? NULL : at;
}

const char *expert_renumbered(struct arena *arena, const char *name, int64_t number)
{
    const char *at = strstr(name, EXPERTS) + strlen(EXPERTS);
    return arena_format(arena, "%.*s%" PRId64 "%s", (int)(at - name), name, number, at + strspn(at, DIGITS));
}
