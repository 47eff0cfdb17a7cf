#include <fcntl.h>
#include <mntent.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "fuse/process.h"
#include "fuse/server.h"
#include "store/disk.h"

static char complaint[512]; /* what libfuse has said while mounting, which it says in pieces */

static void keep_complaint(enum fuse_log_level level, const char *format, va_list args)
{
    (void)level;
    size_t used = strlen(complaint);
    vsnprintf(complaint + used, sizeof complaint - used, format, args);
    complaint[strcspn(complaint, "\n")] = '\0';
}

/* Direct I/O doubles the rate and spares a second copy in the page cache, but np.load(mmap_mode="r") needs shared
 * mappings, which only newer kernels and libfuse allow with it. */
static bool allow_mapping_direct_files(struct fuse_conn_info *connection)
{
#if defined(FUSE_CAP_DIRECT_IO_ALLOW_MMAP) && FUSE_VERSION >= FUSE_MAKE_VERSION(3, 17)
    return fuse_set_feature_flag(connection, FUSE_CAP_DIRECT_IO_ALLOW_MMAP);
#else
    (void)connection;
    return false;
#endif
}

static void on_init(void *context, struct fuse_conn_info *connection)
{
    struct server *server = context;
    enum direct_io wanted = server->options->direct_io;
    bool maps = allow_mapping_direct_files(connection);
    server->direct_io = wanted == DIRECT_IO_ON || (wanted == DIRECT_IO_AUTO && maps);
    connection->max_background = 2 * IO_THREADS;
    connection->congestion_threshold = connection->max_background * 3 / 4;
    server->options->ready(server->options->context);
}

/* With allow_other, others may read the mount only as far as they could read the checkpoint. */
static void narrow_to(struct server *server, const char *path, mode_t needed)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return;
    bool others = (status.st_mode & needed) == needed, group = (status.st_mode >> 3 & needed) == needed;
    if (!others)
        server->visible &= ~(mode_t)S_IRWXO;
    if (!group || (status.st_gid != server->gid && !others))
        server->visible &= ~(mode_t)S_IRWXG;
}

static void find_visibility(struct server *server)
{
    const struct checkpoint *checkpoint = server->tree->top->checkpoint;
    server->visible = checkpoint ? 0777 : 0700; /* a run's later steps may be of any mode */
    for (size_t i = 0;
         checkpoint && i < index_model(checkpoint->index)->from->files->files.count && server->visible != 0700; i++)
        narrow_to(server, index_model(checkpoint->index)->from->files->files.at[i]->path, S_IROTH);
    if (!checkpoint)
        return;
    vec_each (listing, &index_model(checkpoint->index)->from->files->listings) {
        char *path = xformat("%s/%s", index_model(checkpoint->index)->from->files->root, (*listing)->folder);
        narrow_to(server, path, S_IXOTH);
        free(path);
    }
    char *folder = xstrdup(index_model(checkpoint->index)->from->files->root);
    for (char *slash; (slash = strrchr(folder, '/')); *slash = '\0')
        narrow_to(server, folder, S_IXOTH);
    free(folder);
}

static void add_arguments(struct fuse_args *arguments, const struct tree *tree, const struct mount_options *options)
{
    char *all = NULL, *name = xformat("fsname=%s", tree->top->path);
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

static int run_session(struct server *server, struct error *err)
{
    pthread_t watcher;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    errno = pthread_create(&watcher, NULL, watch, server);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (errno)
        return fail_errno(err, "cannot start a thread");
    struct fuse_loop_config config = {.clone_fd = 0, .max_idle_threads = 16};
    int rc = fuse_session_loop_mt(server->session, &config);
    pthread_mutex_lock(&server->lock);
    server->stopping = true;
    pthread_cond_signal(&server->wake);
    pthread_mutex_unlock(&server->lock);
    /* It may be waiting on a page whose read nobody will answer now; ending the process frees it. */
    struct timespec deadline = {wall_clock_ns() / 1000000000 + 2, 0};
    server->watcher_stuck = pthread_timedjoin_np(watcher, NULL, &deadline) != 0;
    return rc < 0 ? fail(err, -rc, "FUSE failed: %s", strerror(-rc)) : 0;
}

int mount_serve(struct tree *tree, const struct mount_options *options, struct error *err)
{
    struct server server;
    struct fuse_lowlevel_ops operations = {.init = on_init};
    struct fuse_args arguments = FUSE_ARGS_INIT(0, NULL);
    server = (struct server){tree, options, .uid = getuid(), .gid = getgid(), .root = {""}};
    pthread_mutex_init(&server.lock, NULL);
    pthread_cond_init(&server.wake, NULL);
    pthread_cond_init(&server.swept, NULL);
    find_visibility(&server);
    add_read_operations(&operations);
    add_write_operations(&operations);
    add_arguments(&arguments, tree, options);

    fuse_set_log_func(keep_complaint);
    server.session = fuse_session_new(&arguments, &operations, sizeof operations, &server);
    fuse_opt_free_args(&arguments);
    if (!server.session)
        return fail(err, EINVAL, "-o: %s; see `ckptfs mount --help` and mount.fuse3(8)", complaint);
    bool mounted =
        fuse_set_signal_handlers(server.session) == 0 && fuse_session_mount(server.session, options->point) == 0;
    fuse_set_log_func(NULL);
    int rc = mounted ? run_session(&server, err) : explain_failure(options, err);
    if (mounted)
        fuse_session_unmount(server.session);
    if (server.watcher_stuck)
        _exit(0);
    fuse_remove_signal_handlers(server.session);
    fuse_session_destroy(server.session);
    inodes_free(&server);
    return rc;
}

bool mount_is_ours(const char *point)
{
    FILE *table = setmntent("/proc/self/mounts", "re");
    bool ours = false;
    for (const struct mntent *entry; table && (entry = getmntent(table));)
        if (text_is(entry->mnt_dir, point))
            ours = text_is(entry->mnt_type, "fuse.ckptfs"); /* the last is the one on top */
    if (table)
        endmntent(table);
    return ours;
}

bool mount_reads_within(const char *folder)
{
    FILE *table = setmntent("/proc/self/mounts", "re");
    bool found = false;
    for (const struct mntent *entry; table && !found && (entry = getmntent(table));)
        found = text_is(entry->mnt_type, "fuse.ckptfs") && path_is_within(entry->mnt_fsname, folder);
    if (table)
        endmntent(table);
    return found;
}

static bool run_fusermount(const char *point, bool lazily)
{
    char *const words[] = {"fusermount3", lazily ? "-uqz" : "-uq", "--", (char *)point, NULL};
    pid_t child;
    int status;
    return posix_spawnp(&child, words[0], NULL, NULL, words, environ) == 0 && waitpid(child, &status, 0) == child &&
           status == 0;
}

/* Until it has gone it holds the checkpoint's files open, and the file system that those are on cannot be unmounted. */
static void wait_for_daemon(const char *pid_text)
{
    enum { MOST_MS = 2000 };
    int64_t pid = 0;
    for (int ms = 0; text_to_count(pid_text, &pid) && ms < MOST_MS && process_is_running((pid_t)pid); ms++)
        usleep(1000);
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
