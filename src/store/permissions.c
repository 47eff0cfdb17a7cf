#include "store/permissions.h"

#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "base/arena.h"
#include "base/map.h"
#include "store/disk.h"

/* One pass over some files and the folders above them. */
struct audit {
    gid_t group;
    mode_t mask;
    struct map seen;
    struct arena arena;
};

/* Which users of one file have the permission that is needed. */
struct access {
    bool owning_group, others, named_users, named_groups;
};

/* With an ACL, the mode's group bits are only an upper bound for the owning group and all named entries. */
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

static mode_t finish_audit(struct audit *audit, const strings *sources)
{
    vec_each (path, sources)
        visit(audit, *path);
    map_free(&audit->seen);
    arena_free(&audit->arena);
    return audit->mask;
}

mode_t permissions_for_group(const strings *sources, gid_t group)
{
    return finish_audit(&(struct audit){.group = group, .mask = ACCESSPERMS}, sources);
}

mode_t permissions_in_folder(const strings *sources, const char *folder)
{
    struct stat status;
    if (stat(folder, &status) < 0)
        return S_IRWXU;
    struct audit audit = {.group = status.st_gid, .mask = ACCESSPERMS};
    for (char *above = path_parent(folder); above;) {
        const char *kept = arena_strdup(&audit.arena, above);
        free(above);
        above = map_get(&audit.seen, kept) ? NULL : path_parent(kept);
        map_put(&audit.seen, kept, kept);
    }
    mode_t mask = finish_audit(&audit, sources);
    /* A default ACL gives the group's bits to whomever it names. */
    bool names_others = getxattr(folder, "system.posix_acl_default", NULL, 0) > 0;
    return names_others && !(mask & S_IROTH) ? S_IRWXU : mask;
}
