#include "fuse/mount.h"

#include <fcntl.h>
#include <mntent.h>
#include <poll.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "fuse/direct_mmap.h"
#include "store/disk.h"
#include "tree/attributes.h"

/* This collects the first line that libfuse logs while mounting, which arrives in pieces. */
static char complaint[512];

static void keep_complaint(enum fuse_log_level level, const char *format, va_list args)
{
    (void)level;
    size_t used = strlen(complaint);
    vsnprintf(complaint + used, sizeof complaint - used, format, args);
    complaint[strcspn(complaint, "\n")] = '\0';
}

static void on_init(void *context, struct fuse_conn_info *connection)
{
    struct server *server = context;
    enum direct_io wanted = server->options->direct_io;
    bool maps = direct_mmap_request(server, connection);
    server->vfs_options.direct_io = wanted == DIRECT_IO_ON || (wanted == DIRECT_IO_AUTO && maps);
    server->vfs_options.caches_mapped = wanted != DIRECT_IO_ON;
    connection->max_background = 2 * IO_THREADS;
    connection->congestion_threshold = connection->max_background * 3 / 4;
    server->options->ready(server->options->context);
}

static bool has_option(const struct mount_options *options, const char *name)
{
    vec_each (option, &options->fuse)
        if (text_is(*option, name))
            return true;
    return false;
}

static void add_arguments(struct fuse_args *arguments, const struct tree *tree, const struct mount_options *options)
{
    char *all = NULL, *name = xformat("fsname=%s", tree_path(tree));
    fuse_opt_add_opt(&all, "subtype=ckptfs");
    fuse_opt_add_opt_escaped(&all, name);
    vec_each (option, &options->fuse)
        fuse_opt_add_opt(&all, *option);
    fuse_opt_add_opt(&all, "default_permissions,nosuid,nodev");
    fuse_opt_add_arg(arguments, "ckptfs");
    fuse_opt_add_arg(arguments, "-o");
    fuse_opt_add_arg(arguments, all);
    free(all);
    free(name);
}

static int explain_failure(const struct mount_options *options, struct error *err)
{
    const char *point = options->point;
    static const char without[] = "Every command but `mount` works without FUSE: try `ckptfs cat` or `ckptfs export`";
    if (access("/dev/fuse", F_OK) < 0)
        return fail(err, ENODEV,
                    "there is no /dev/fuse: run `modprobe fuse`, or start the container with `--device /dev/fuse "
                    "--cap-add SYS_ADMIN`. %s",
                    without);
    if (access("/dev/fuse", R_OK | W_OK) < 0)
        return fail(err, EACCES, "/dev/fuse cannot be opened: it should have mode 0666. %s", without);
    vec_each (option, &options->fuse)
        if (geteuid() != 0 && (text_is(*option, "allow_other") || text_is(*option, "allow_root")))
            return fail(err, EPERM, "%s: cannot be mounted on; -o %s needs the line user_allow_other in /etc/fuse.conf",
                        point, *option);
    return fail(err, EPERM,
                "%s: cannot be mounted on%s%s. It must be a folder that you can write to, and fusermount3 (package "
                "fuse3) must be installed. %s",
                point, *complaint ? ": " : "", complaint, without);
}

/* Reads that wait on slow storage each hold a thread, and must not use them all up. From version 3.12, libfuse stops at
 * ten unless it is told otherwise. */
static int run_session(struct fuse_session *session, struct error *err)
{
    enum { IDLE_THREADS = 16 };
#if FUSE_USE_VERSION >= FUSE_MAKE_VERSION(3, 12)
    struct fuse_loop_config *config = fuse_loop_cfg_create();
    if (!config)
        return fail(err, ENOMEM, "there is not enough memory to start FUSE");
    fuse_loop_cfg_set_max_threads(config, MOST_THREADS);
    fuse_loop_cfg_set_idle_threads(config, IDLE_THREADS);
    int rc = fuse_session_loop_mt(session, config);
    fuse_loop_cfg_destroy(config);
#else
    int rc = fuse_session_loop_mt(session, &(struct fuse_loop_config){.max_idle_threads = IDLE_THREADS});
#endif
    return rc < 0 ? fail(err, -rc, "FUSE failed: %s", strerror(-rc)) : 0;
}

int mount_serve(struct tree *tree, const struct mount_options *options, struct error *err)
{
    struct server server = {.options = options, .vfs_options = {.is_shared = has_option(options, "allow_other")}};
    struct fuse_lowlevel_ops operations = OPERATIONS;
    struct fuse_args arguments = FUSE_ARGS_INIT(0, NULL);
    operations.init = on_init;
    add_arguments(&arguments, tree, options);

    fuse_set_log_func(keep_complaint);
    server.session = fuse_session_new(&arguments, &operations, sizeof operations, &server);
    fuse_opt_free_args(&arguments);
    if (!server.session)
        return fail(err, EINVAL, "-o: %s; see `ckptfs mount --help` and mount.fuse3(8)", complaint);
    server.vfs = vfs_new(tree, &server.vfs_options);
    bool mounted =
        fuse_set_signal_handlers(server.session) == 0 && fuse_session_mount(server.session, options->point) == 0;
    fuse_set_log_func(NULL);
    if (mounted)
        direct_mmap_prepare(&server);
    int rc = mounted ? run_session(server.session, err) : explain_failure(options, err);
    if (mounted)
        fuse_session_unmount(server.session);
    fuse_remove_signal_handlers(server.session);
    fuse_session_destroy(server.session);
    vfs_free(server.vfs);
    return rc;
}

bool mount_is_ours(const char *point)
{
    FILE *table = setmntent("/proc/self/mounts", "re");
    bool ours = false;
    for (const struct mntent *entry; table && (entry = getmntent(table));)
        if (text_is(entry->mnt_dir, point))
            ours = text_is(entry->mnt_type, "fuse.ckptfs"); /* The last one is on top. */
    if (table)
        endmntent(table);
    return ours;
}

static bool has_mount_near(const char *folder, bool or_above)
{
    FILE *table = setmntent("/proc/self/mounts", "re");
    bool found = false;
    for (const struct mntent *entry; table && !found && (entry = getmntent(table));)
        found = text_is(entry->mnt_type, "fuse.ckptfs") &&
                (path_is_within(entry->mnt_fsname, folder) || (or_above && path_is_within(folder, entry->mnt_fsname)));
    if (table)
        endmntent(table);
    return found;
}

bool mount_reads_within(const char *folder)
{
    return has_mount_near(folder, false);
}

void mount_await_lookups(const char *checkpoint)
{
    enum { MARGIN_MS = 50 }; /* The kernel counts in ticks, and a lookup may have been under way. */
    if (has_mount_near(checkpoint, true))
        poll(NULL, 0, (int)(CACHE_SECONDS * 1000) + MARGIN_MS);
}

static bool run_fusermount(const char *point, bool lazily)
{
    char *const words[] = {"fusermount3", lazily ? "-uqz" : "-uq", "--", (char *)point, NULL};
    pid_t child;
    int status;
    return posix_spawnp(&child, words[0], NULL, NULL, words, environ) == 0 && waitpid(child, &status, 0) == child &&
           status == 0;
}

/* Until the daemon has exited, it holds the checkpoint's files open, and their file system cannot be unmounted. */
static void wait_for_daemon(const char *pid_text)
{
    enum { MOST_MS = 2000 };
    int64_t pid;
    int fd = text_to_count(pid_text, &pid) ? (int)syscall(SYS_pidfd_open, (pid_t)pid, 0) : -1;
    if (fd < 0)
        return;
    poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, MOST_MS);
    close(fd);
}

int mount_remove(const char *point, struct error *err)
{
    char pid[16] = "";
    if (!mount_is_ours(point))
        return fail(err, EINVAL, "%s: is not a ckptfs mount; `findmnt -t fuse.ckptfs` lists those", point);
    bool dead = getxattr(point, DAEMON_ATTRIBUTE, pid, sizeof pid - 1) < 0 && errno == ENOTCONN;
    if (umount2(point, UMOUNT_NOFOLLOW | (dead ? MNT_DETACH : 0)) == 0 ||
        (errno == EPERM && run_fusermount(point, dead))) {
        wait_for_daemon(pid);
        return 0;
    }
    if (geteuid() != 0 && access("/etc/mtab", F_OK) < 0)
        return fail(err, ENOENT,
                    "%s: fusermount3 needs /etc/mtab to unmount; as root, run `ln -s /proc/self/mounts /etc/mtab`",
                    point);
    return fail(err, EBUSY,
                "%s: is in use, or is another user's; close its files and leave its folders, or detach it with "
                "`fusermount3 -uz`",
                point);
}

const char *mount_library_version(void)
{
    return fuse_pkgversion();
}
