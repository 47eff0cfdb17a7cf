/* A library for LD_PRELOAD that makes one allocation fail, and counts them all.
 *
 * FAILALLOC names a file of four 64-bit integers, which the test may change while the program runs. The first counts
 * down with each allocation, and the one that takes it to zero fails. If the second is not zero, allocations that
 * libfuse and the C library make for themselves are not counted: libfuse ends a mount when some of those fail. The
 * last two count the allocations and their bytes. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct {
    _Atomic int64_t countdown, spares_libraries, calls, bytes;
} * control;

__attribute__((constructor)) static void map_control(void)
{
    const char *path = getenv("FAILALLOC");
    int fd = path ? open(path, O_RDWR) : -1;
    if (fd < 0)
        abort();
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    unsetenv("LD_PRELOAD"); /* Programs that this one starts are not under test. */
}

static bool is_spared(void *caller)
{
    Dl_info object;
    return dladdr(caller, &object) && (strstr(object.dli_fname, "/libfuse") || strstr(object.dli_fname, "/libc.") ||
                                       strstr(object.dli_fname, "/ld-"));
}

static _Thread_local bool is_starting_thread;

/* AddressSanitizer calls this as a thread starts, and aborts if it runs out of memory. ckptfs never calls it. */
int pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes)
{
    is_starting_thread = true;
    __typeof__(pthread_getattr_np) *real = dlsym(RTLD_NEXT, "pthread_getattr_np");
    int rc = real(thread, attributes);
    is_starting_thread = false;
    return rc;
}

static bool must_fail(void *caller, size_t bytes)
{
    if (!control || is_starting_thread)
        return false;
    control->calls++;
    control->bytes += (int64_t)bytes;
    if (control->countdown <= 0 || (control->spares_libraries && is_spared(caller)) || --control->countdown != 0)
        return false;
    errno = ENOMEM;
    return true;
}

#define REPLACE(type, name, parameters, arguments, bytes)                             \
    type name parameters                                                              \
    {                                                                                 \
        static __typeof__(name) *_Atomic real;                                        \
        if (!real)                                                                    \
            real = dlsym(RTLD_NEXT, #name);                                           \
        return must_fail(__builtin_return_address(0), bytes) ? NULL : real arguments; \
    }

REPLACE(void *, malloc, (size_t size), (size), size)
REPLACE(void *, calloc, (size_t count, size_t size), (count, size), count *size)
REPLACE(void *, realloc, (void *old, size_t size), (old, size), size)
REPLACE(void *, reallocarray, (void *old, size_t count, size_t size), (old, count, size), count *size)
REPLACE(char *, strdup, (const char *text), (text), strlen(text))
REPLACE(char *, strndup, (const char *text, size_t length), (text, length), strnlen(text, length))
