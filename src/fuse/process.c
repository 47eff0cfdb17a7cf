#include "fuse/process.h"

#include <stdio.h>

#include "base/text.h"

enum { FLAG_EXITING = 0x4, FLAG_SIGNALED = 0x400, FIELDS_BEFORE_FLAGS = 7 };

/* /proc/PID/stat is "pid (name) state parent group session tty foreground flags ...". */
static bool read_status(pid_t pid, char name[64], unsigned long *flags)
{
    char path[64], line[512] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    const char *start = fgets(line, sizeof line, file) ? strchr(line, '(') : NULL, *at = strrchr(line, ')');
    fclose(file);
    if (!start || !at)
        return false;
    snprintf(name, 64, "%.*s", (int)(at - start - 1), start + 1);
    for (int field = 0; at && field < FIELDS_BEFORE_FLAGS; field++)
        at = strchr(at + 1, ' ');
    *flags = at ? strtoul(at, NULL, 10) : 0;
    return true;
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
