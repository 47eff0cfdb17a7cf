#include "fuse/process.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/text.h"

enum { FLAG_EXITING = 0x4, FLAG_SIGNALED = 0x400, FIELDS_BEFORE_FLAGS = 7 };

/* Returns the count of bytes, after which there is a NUL. */
static size_t read_proc(pid_t pid, const char *name, off_t offset, char *bytes, size_t size)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t count = fd < 0 ? 0 : pread(fd, bytes, size - 1, offset);
    if (fd >= 0)
        close(fd);
    bytes[count < 0 ? 0 : count] = '\0';
    return count < 0 ? 0 : (size_t)count;
}

/* /proc/PID/stat is "pid (name) state parent group session tty foreground flags ...". */
static bool read_status(pid_t pid, char name[64], unsigned long *flags)
{
    char line[512];
    read_proc(pid, "stat", 0, line, sizeof line);
    const char *start = strchr(line, '('), *at = strrchr(line, ')');
    if (!start || !at)
        return false;
    snprintf(name, 64, "%.*s", (int)(at - start - 1), start + 1);
    for (int field = 0; at && field < FIELDS_BEFORE_FLAGS; field++)
        at = strchr(at + 1, ' ');
    *flags = at ? strtoul(at, NULL, 10) : 0;
    return true;
}

pid_t process_of_thread(pid_t thread)
{
    char text[512];
    read_proc(thread, "status", 0, text, sizeof text);
    const char *number = text_after(strstr(text, "\nTgid:"), "\nTgid:");
    return number ? (pid_t)strtol(number, NULL, 10) : thread;
}

bool process_was_killed(pid_t pid)
{
    char name[64];
    unsigned long flags;
    return read_status(pid, name, &flags) && flags & FLAG_SIGNALED;
}

bool process_is_running(pid_t pid)
{
    char name[64];
    unsigned long flags;
    return read_status(pid, name, &flags) && !(flags & (FLAG_EXITING | FLAG_SIGNALED));
}

bool process_is_called(pid_t pid, const char *name)
{
    char own[64];
    unsigned long flags;
    return read_status(pid, own, &flags) && text_is(own, name);
}

/* A line of /proc/PID/maps is "range permissions offset device inode path". */
bool process_has_mapped(pid_t pid, ino_t file)
{
    char path[64], wanted[32], *line = NULL;
    size_t room = 0;
    bool found = false;
    snprintf(path, sizeof path, "/proc/%d/maps", pid);
    snprintf(wanted, sizeof wanted, " %ju ", (uintmax_t)file);
    FILE *maps = fopen(path, "re");
    while (maps && !found && getline(&line, &room, maps) > 0)
        found = strstr(line, " rw-s ") && strstr(line, wanted);
    if (maps)
        fclose(maps);
    free(line);
    return found;
}

static bool path_ends_in(char *path, const char *name)
{
    for (size_t length = strlen(path); length && path[length - 1] == '/';)
        path[--length] = '\0';
    return text_is(text_last(path, '/'), name);
}

/* /proc/PID/syscall is "number argument ..." once the process sleeps. Where only root may read that, mkdir(1) can
 * still be told by its command line. */
bool process_is_making_folder(pid_t pid, const char *name)
{
    char text[PATH_MAX], *end;
    for (int tries = 0; read_proc(pid, "syscall", 0, text, sizeof text) && text_after(text, "running") && tries < 1000;
         tries++)
        sched_yield();
    long number = strtol(text, &end, 10);
    if (end > text) {
        unsigned long long first = strtoull(end, &end, 16), path = number == SYS_mkdirat ? strtoull(end, NULL, 16) : 0;
#ifdef SYS_mkdir
        path = number == SYS_mkdir ? first : path;
#endif
        (void)first;
        return path && read_proc(pid, "mem", (off_t)path, text, sizeof text) && path_ends_in(text, name);
    }
    size_t length = process_is_called(pid, "mkdir") ? read_proc(pid, "cmdline", 0, text, sizeof text) : 0;
    for (size_t at = 0, size; at < length; at += size + 1) {
        size = strlen(text + at);
        if (path_ends_in(text + at, name))
            return true;
    }
    return false;
}
