#include "vfs/privacy.h"

#include <unistd.h>

#include "base/checked.h"
#include "base/lock.h"
#include "store/permissions.h"
#include "tree/attributes.h"

#define SECOND_NS 1000000000LL

struct privacy {
    bool is_shared;
    strings sources;
    struct arena arena;

    struct lock lock;
    mode_t mask;
    int64_t expires_ns;
};

/* A checkpoint of very many files is looked at less often, so that this takes at most a tenth of the time. */
static int audit_sources(void *context, struct error *err)
{
    (void)err;
    struct privacy *privacy = context;
    int64_t start = monotonic_ns();
    if (privacy->mask != S_IRWXU)
        privacy->mask &= permissions_for_group(&privacy->sources, getgid());
    privacy->expires_ns = start + max_i64(SECOND_NS, 10 * (monotonic_ns() - start));
    return 0;
}

struct privacy *privacy_new(const struct tree *tree, bool is_shared)
{
    struct privacy *privacy = xcalloc(1, sizeof *privacy);
    privacy->is_shared = is_shared;
    lock_init(&privacy->lock, LOCK_PRIVACY);
    tree_sources(tree, &privacy->arena, &privacy->sources);
    /* A run has no sources yet, and its later steps may have any mode. */
    privacy->mask = privacy->sources.count ? ACCESSPERMS : S_IRWXU;
    audit_sources(privacy, NULL);
    return privacy;
}

void privacy_free(struct privacy *privacy)
{
    lock_destroy(&privacy->lock);
    vec_free(&privacy->sources);
    arena_free(&privacy->arena);
    free(privacy);
}

mode_t privacy_mask(struct privacy *privacy, double *seconds)
{
    if (!privacy->is_shared)
        return privacy->mask;
    struct error ignored;
    lock_take(&privacy->lock);
    bool is_known = monotonic_ns() < privacy->expires_ns || memory_guard(audit_sources, privacy, &ignored) == 0;
    mode_t mask = is_known ? privacy->mask : S_IRWXU;
    double left = (double)max_i64(privacy->expires_ns - monotonic_ns(), 0) / SECOND_NS;
    lock_release(&privacy->lock);
    *seconds = left < *seconds ? left : *seconds;
    return mask;
}

mode_t privacy_export_mask(const struct privacy *privacy, const struct node *node)
{
    if (node_is_in_steps(node) && node->type != NODE_LINK)
        return S_IRWXU;
    if (!privacy->is_shared || !node_is_export(node))
        return ACCESSPERMS;
    struct arena arena = {0};
    strings paths = {0};
    node_side_files(node, &arena, &paths);
    mode_t mask = permissions_for_group(&paths, getgid());
    vec_free(&paths);
    arena_free(&arena);
    return mask;
}
