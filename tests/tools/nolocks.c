/* A library for LD_PRELOAD under which record locks fail with the errno in NOLOCKS, as on NFS without its lock daemon
 * (ENOLCK) or on Lustre without -o flock (ENOSYS). */
#undef _FILE_OFFSET_BITS
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int fcntl64(int fd, int command, ...)
{
    va_list args;
    va_start(args, command);
    void *argument = va_arg(args, void *);
    va_end(args);
    const char *cause = getenv("NOLOCKS");
    if (!cause || (command != F_GETLK && command != F_SETLK && command != F_SETLKW))
        return (int)syscall(SYS_fcntl, fd, command, argument);
    errno = (int)strtol(cause, NULL, 10);
    return -1;
}
