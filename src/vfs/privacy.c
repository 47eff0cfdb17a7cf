#include "vfs/privacy.h"

#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/lock.h"
#include "store/disk.h"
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

/* One pass over some files and the folders above them. */
struct audit {
    bool reads_acls;
    gid_t group; /* The mount shows this group on all of its files. */
    mode_t mask;
    struct map seen;
    struct arena arena;
};

/* Which users of one file have the permission that is needed. */
struct access {
    bool owning_group, others, named_users, named_groups;
};

/* With an ACL, the mode's group bits are only an upper bound, which applies to the owning group and all named entries.
 */
static void apply_acl(const char *path, mode_t needed, struct access *access)
{
    enum { MOST_ENTRIES = 512 };
    struct {
        struct posix_acl_xattr_header header;
        struct posix_acl_xattr_entry entries[MOST_ENTRIES];
    } acl;
    ssize_t size = getxattr(path, "system.posix_acl_access", &acl, sizeof acl);
    if (size < 0 && errno != ENODATA && errno != EOPNOTSUPP)
        *access = (struct access){0};
    bool within_bound = access->owning_group;
    for (size_t i = 0; size > 0 && sizeof acl.header + (i + 1) * sizeof *acl.entries <= (size_t)size; i++) {
        if (within_bound && acl.entries[i].e_perm & needed)
            continue;
        access->owning_group &= acl.entries[i].e_tag != ACL_GROUP_OBJ;
        access->named_users &= acl.entries[i].e_tag != ACL_USER;
        access->named_groups &= acl.entries[i].e_tag != ACL_GROUP;
    }
}

static void judge(struct audit *audit, const char *path, const struct stat *status)
{
    mode_t needed = S_ISDIR(status->st_mode) ? S_IXOTH : S_IROTH;
    struct access access = {
        .owning_group = status->st_mode >> 3 & needed,
        .others = status->st_mode & needed,
        .named_users = true,
        .named_groups = true,
    };
    if (audit->reads_acls)
        apply_acl(path, needed, &access);
    bool is_our_group = status->st_gid == audit->group;
    bool outsiders = access.others && access.named_users && access.named_groups;
    if (!outsiders || !(is_our_group || access.owning_group))
        audit->mask &= ~(mode_t)S_IRWXO;
    if (!access.owning_group || !(is_our_group ? access.named_users : outsiders))
        audit->mask &= ~(mode_t)S_IRWXG;
}

/* Judges a path, each folder above it, and the same for the target of each link among them. */
static void visit(struct audit *audit, const char *start)
{
    for (char *path = xstrdup(start); path;) {
        if (audit->mask == S_IRWXU || map_get(&audit->seen, path)) {
            free(path);
            return;
        }
        const char *kept = arena_strdup(&audit->arena, path);
        map_put(&audit->seen, kept, kept);
        free(path);
        path = path_parent(kept);
        struct stat status;
        if (lstat(kept, &status) < 0) {
            audit->mask = errno == ENOENT || errno == ENOTDIR ? audit->mask : S_IRWXU;
        } else if (S_ISLNK(status.st_mode)) {
            char *target = path_resolve(kept);
            visit(audit, target);
            free(target);
        } else {
            judge(audit, kept, &status);
        }
    }
}

static mode_t mask_of(const struct privacy *privacy, const strings *paths, mode_t most)
{
    struct audit audit = {.reads_acls = privacy->is_shared, .group = getgid(), .mask = most};
    vec_each (path, paths)
        visit(&audit, *path);
    map_free(&audit.seen);
    arena_free(&audit.arena);
    return audit.mask;
}

/* A checkpoint of very many files is looked at less often, so that this takes at most a tenth of the time. */
static void audit_sources(struct privacy *privacy)
{
    int64_t start = monotonic_ns();
    privacy->mask = mask_of(privacy, &privacy->sources, privacy->mask);
    privacy->expires_ns = start + max_i64(SECOND_NS, 10 * (monotonic_ns() - start));
}

struct privacy *privacy_new(const struct tree *tree, bool is_shared)
{
    struct privacy *privacy = xcalloc(1, sizeof *privacy);
    privacy->is_shared = is_shared;
    lock_init(&privacy->lock, LOCK_PRIVACY);
    tree_sources(tree, &privacy->arena, &privacy->sources);
    /* A run has no sources yet, and its later steps may have any mode. */
    privacy->mask = privacy->sources.count ? ACCESSPERMS : S_IRWXU;
    audit_sources(privacy);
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
    lock_take(&privacy->lock);
    if (monotonic_ns() >= privacy->expires_ns)
        audit_sources(privacy);
    mode_t mask = privacy->mask;
    double left = (double)max_i64(privacy->expires_ns - monotonic_ns(), 0) / SECOND_NS;
    lock_release(&privacy->lock);
    *seconds = left < *seconds ? left : *seconds;
    return mask;
}

mode_t privacy_export_mask(const struct privacy *privacy, const struct node *node)
{
    if (!privacy->is_shared || !node_is_export(node))
        return ACCESSPERMS;
    struct arena arena = {0};
    strings paths = {0};
    node_side_files(node, &arena, &paths);
    mode_t mask = mask_of(privacy, &paths, ACCESSPERMS);
    vec_free(&paths);
    arena_free(&arena);
    return mask;
}
