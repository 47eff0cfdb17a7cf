#include "audit/findings.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/checked.h"

void findings_init(struct findings *findings)
{
    *findings = (struct findings){0};
    lock_init(&findings->lock, LOCK_FINDINGS);
}

void findings_free(struct findings *findings)
{
    vec_free(&findings->list);
    arena_free(&findings->arena);
    lock_destroy(&findings->lock);
}

void findings_add(struct findings *findings, struct finding finding, const char *format, ...)
{
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    lock_take(&findings->lock);
    finding.text = arena_strdup(&findings->arena, text);
    finding.path = arena_strdup(&findings->arena, finding.path);
    finding.element = arena_strdup(&findings->arena, finding.element);
    finding.file = arena_strdup(&findings->arena, finding.file);
    vec_push(&findings->list, finding);
    lock_release(&findings->lock);
}

static int compare_findings(const void *left, const void *right)
{
    const struct finding *a = left, *b = right;
    int order = compare_i64(b->severity, a->severity);
    order = order ? order : text_compare_natural(a->path ? a->path : "", b->path ? b->path : "");
    order = order ? order : compare_i64(a->rank, b->rank);
    order = order ? order : text_compare_natural(a->element ? a->element : "", b->element ? b->element : "");
    return order ? order : text_compare_natural(a->text, b->text);
}

void findings_sort(struct findings *findings)
{
    vec_sort(&findings->list, compare_findings);
}
