#include <dirent.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"
#include "store/disk.h"
#include "store/watch.h"
#include "tree/attributes.h"

static int check_point(const char *point, struct error *err)
{
    struct stat status;
    if (mount_is_ours(point))
        return fail(err, EBUSY, "%s: already has a ckptfs mount%s; `ckptfs unmount` clears it", point,
                    statvfs(point, &(struct statvfs){0}) < 0 && errno == ENOTCONN ? ", whose daemon was killed" : "");
    if (mount_reads_within(point)) /* Two daemons could wait for each other. */
        return fail(err, EBUSY,
                    "%s: a mount there would cover a checkpoint that is mounted; choose another mount point", point);
    if (stat(point, &status) < 0)
        return errno == ENOENT ? fail(err, ENOENT, "%s: the mount point does not exist; make it with mkdir", point)
                               : fail_errno(err, "%s", point);
    return S_ISDIR(status.st_mode) ? 0 : fail(err, ENOTDIR, "%s: the mount point is not a folder", point);
}

static int check_not_covered(const char *needed, const char *point, struct error *err)
{
    char *path = path_resolve(needed);
    int rc = path_is_within(path, point)
                 ? fail(err, EINVAL, "%s: a mount there would cover %s; choose another mount point", point, path)
                 : 0;
    free(path);
    return rc;
}

/* A daemon that read anything through its own mount would wait for itself. */
static int check_apart(struct tree *tree, const char *point, struct error *err)
{
    if (tree_is_run(tree) && path_is_within(point, tree_path(tree)))
        return fail(err, EINVAL, "%s: is inside the run folder; choose a mount point outside it", point);
    if (tree->saves && path_is_within(point, tree->saves->path)) {
        say("%s: is inside the folder of saves, so the mount has no steps/", point);
        tree_hide_saves(tree);
    }
    struct arena arena = {0};
    strings others = {0}, sources = {0};
    tree_other_paths(tree, &arena, &others);
    tree_sources(tree, &arena, &sources);
    int rc = check_not_covered(tree_path(tree), point, err);
    for (size_t i = 0; rc == 0 && i < others.count; i++)
        rc = check_not_covered(others.at[i], point, err);
    struct stat status;
    for (size_t i = 0; rc == 0 && i < sources.count; i++)
        if (path_is_within(sources.at[i], point) && !(stat(sources.at[i], &status) == 0 && S_ISDIR(status.st_mode)))
            rc = fail(err, EINVAL, "%s: a mount there would cover part of the checkpoint; choose another mount point",
                      point);
    vec_free(&others);
    vec_free(&sources);
    arena_free(&arena);
    return rc;
}

/* The daemon holds a descriptor for each file that any process is writing, so a shell's usual 1,024 are too few. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0)
        return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static void stay(void *unused)
{
    (void)unused;
}

/* Lets go of the terminal, and tells the waiting parent that the tree can be read. */
static void detach(void *context)
{
    int *report = context, nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = 0; nothing >= 0 && fd <= STDERR_FILENO; fd++)
        dup2(nothing, fd);
    if (nothing > STDERR_FILENO)
        close(nothing);
    setsid();
    struct error ignored;
    if (chdir("/") == 0)
        disk_write(*report, "", 1, -1, "", &ignored);
    close(*report);
}

static int serve(struct invocation *call, struct error *err)
{
    watches_enable();
    raise_descriptor_limit();
    char *point = path_resolve(call->operands.at[1]);
    struct tree *tree = check_point(point, err) < 0 ? NULL : open_tree(call, call->operands.at[0], err);
    int rc = !tree ? -1 : check_apart(tree, point, err);
    if (rc == 0 && tree->top->is_run && call->settings.overlay.step)
        rc = fail(err, EINVAL, "--step is the count of one save, and %s is a run; mount one of its saves",
                  call->operands.at[0]);
    size_t problems = rc == 0 ? tree_problem_count(tree) : 0;
    if (problems && isatty(STDERR_FILENO))
        say("see %s/problems.txt (%zu line%s)", call->operands.at[1], problems, problems == 1 ? "" : "s");
    call->mount.point = point;
    if (rc == 0)
        rc = mount_serve(tree, &call->mount, err);
    tree_free(tree);
    free(point);
    return rc;
}

/* Whoever waits for the end of a pipe that was handed to the command must not wait for the daemon. */
static void close_inherited(int kept)
{
    DIR *open_now = opendir("/proc/self/fd");
    for (const struct dirent *entry; open_now && (entry = readdir(open_now));) {
        int64_t fd;
        if (text_to_count(entry->d_name, &fd) && fd > STDERR_FILENO && fd != kept && fd != dirfd(open_now))
            close((int)fd);
    }
    if (open_now)
        closedir(open_now);
}

/* The fork comes first, since neither SQLite nor threads survive one. Until it detaches, the child shares the
 * terminal, so it reports its own errors and Ctrl-C reaches it. */
static int run(struct invocation *call, struct error *err)
{
    int ends[2];
    call->mount.ready = stay;
    if (call->foreground)
        return serve(call, err);
    pid_t child = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
    if (child < 0)
        return fail_errno(err, "cannot start the daemon");
    if (child == 0) {
        close_inherited(ends[1]);
        call->mount.ready = detach;
        call->mount.context = &ends[1];
        return serve(call, err);
    }
    char byte;
    int status = 0;
    close(ends[1]);
    if (read(ends[0], &byte, 1) == 1)
        return 0;
    waitpid(child, &status, 0);
    return WIFSIGNALED(status)
               ? fail(err, EINTR, "the daemon was ended by signal %d before the tree was ready", WTERMSIG(status))
               : EXIT_TROUBLE;
}

const struct command COMMAND_MOUNT = {
    "mount",
    "CKPT MNT",
    2,
    2,
    TAKES_MOUNT,
    run,
    "show a checkpoint, or a run of them, as files",
    "Mounts CKPT, a folder or one file, on the folder MNT, and returns once the tree can be read.\n"
    "Tensors are under model/, optim/ and extra/; other shardings under views/; other formats under export/.",
    "ckptfs mount run/step-1000 mnt && cp mnt/optim/layers.0.w1.weight/exp_avg.npy .",
};

static int run_unmount(struct invocation *call, struct error *err)
{
    char *point = path_resolve(call->operands.at[0]);
    int rc = mount_remove(point, err);
    free(point);
    return rc;
}

const struct command COMMAND_UNMOUNT = {
    "unmount",
    "MNT",
    1,
    1,
    0,
    run_unmount,
    "end a mount",
    "Unmounts MNT. It also clears a mount point whose daemon was killed.",
    "ckptfs unmount mnt",
};
