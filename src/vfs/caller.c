#include "vfs/caller.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/text.h"

enum { TEXT_BYTES = 2048 };

/* A /proc that was mounted for another PID namespace gives the same numbers to other processes. */
static bool proc_is_ours(void)
{
    char link[32] = "";
    return readlink("/proc/self", link, sizeof link - 1) > 0 && strtol(link, NULL, 10) == getpid();
}

static bool read_proc(pid_t thread, const char *name, char text[TEXT_BYTES])
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", thread, name);
    int fd = thread && proc_is_ours() ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return false;
    ssize_t count = read(fd, text, TEXT_BYTES - 1);
    close(fd);
    text[count < 0 ? 0 : count] = '\0';
    return count > 0;
}

pid_t caller_process(pid_t thread)
{
    char text[TEXT_BYTES];
    const char *number = read_proc(thread, "status", text) ? text_after(strstr(text, "\nTgid:"), "\nTgid:") : NULL;
    return number ? (pid_t)strtol(number, NULL, 10) : 0;
}

/* Fields are numbered as in proc(5). The second is a name in parentheses, which may hold any character. */
static unsigned long stat_field(const char *text, int number)
{
    const char *at = strrchr(text, ')');
    for (int field = 2; at && field < number; field++)
        at = strchr(at + 1, ' ');
    return at ? strtoul(at, NULL, 10) : 0;
}

/* The exit status of another user's process reads as 0, and its links cannot be read. */
static bool hides_exit_status(pid_t thread)
{
    char path[64], target[1];
    snprintf(path, sizeof path, "/proc/%d/root", thread);
    return readlink(path, target, sizeof target) < 0 && errno == EACCES;
}

/* A normal exit ends the other threads with SIGKILL, so the flag alone does not show a kill. The exit status does.
 * Where that is hidden, the flag of the main thread stands in, since that thread is the one that usually calls exit. */
bool caller_was_killed(pid_t thread)
{
    enum { FIELD_FLAGS = 9, FIELD_EXIT_STATUS = 52, FLAG_SIGNALED = 0x400 };
    char text[TEXT_BYTES];
    if (!read_proc(thread, "stat", text) || !(stat_field(text, FIELD_FLAGS) & FLAG_SIGNALED))
        return false;
    if (!hides_exit_status(thread))
        return WIFSIGNALED((int)stat_field(text, FIELD_EXIT_STATUS));
    return read_proc(caller_process(thread), "stat", text) && stat_field(text, FIELD_FLAGS) & FLAG_SIGNALED;
}

static enum system_call classify_open(unsigned long long flags)
{
    return flags & O_CREAT && flags & O_EXCL ? CALL_EXCLUSIVE_CREATE : CALL_OTHER;
}

/* The file holds the call's number and its arguments, or "running" until the thread has gone to sleep. */
enum system_call caller_system_call(pid_t thread)
{
    enum { MOST_TRIES = 20000, PAUSE_US = 50 };
    char text[TEXT_BYTES], *end;
    for (int tries = 0;; tries++) {
        if (tries == MOST_TRIES || !read_proc(thread, "syscall", text))
            return CALL_UNKNOWN;
        if (!text_after(text, "running"))
            break;
        usleep(PAUSE_US);
    }
    long number = strtol(text, &end, 10);
    unsigned long long arguments[3];
    for (int i = 0; i < 3; i++)
        arguments[i] = strtoull(end, &end, 16);
    switch (number) {
#ifdef SYS_open
    case SYS_open:
        return classify_open(arguments[1]);
    case SYS_mkdir:
#endif
    case SYS_mkdirat:
        return CALL_MKDIR;
    case SYS_openat:
        return classify_open(arguments[2]);
    default:
        return CALL_OTHER;
    }
}
