/* Gives each call the surroundings that the program has, inside a process that belongs to someone else. */
#include <fenv.h>
#include <locale.h>
#include <stdio.h>

#include "base/json.h"
#include "index/folder.h"
#include "library/handles.h"
#include "store/unpack.h"

/* Calls share this lock, and a fork takes it alone. A child therefore never starts with one of our locks taken, or in
 * the middle of a query. It prefers the fork, which busy readers would otherwise starve. */
static pthread_rwlock_t gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static void before_fork(void)
{
    pthread_rwlock_wrlock(&gate);
}

static void after_fork_in_parent(void)
{
    pthread_rwlock_unlock(&gate);
}

static void after_fork_in_child(void)
{
    gate = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    threads_after_fork();
    unpack_after_fork();
    index_folders_after_fork();
}

static json_malloc_t hosts_json_malloc;

/* The host may use Jansson too, and its own calls must still see an allocation fail. */
static void *allocate_json(size_t size)
{
    void *memory = hosts_json_malloc(size);
    if (!memory && memory_is_guarded())
        out_of_memory();
    return memory;
}

static void set_up(void)
{
    json_free_t hosts_json_free;
    json_get_alloc_funcs(&hosts_json_malloc, &hosts_json_free);
    json_set_alloc_funcs(allocate_json, hosts_json_free);
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* A host's decimal comma would change the numbers that are parsed and written. Its flushing of denormals, as
 * torch.set_flush_denormal() asks for, would change casts; the pool's threads inherit the mode from here. */
int library_call(int (*function)(void *, struct error *), void *context, struct ckptfs_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct error err;
    fenv_t hosts_mode;
    int hosts_cancelling;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &hosts_cancelling);
    pthread_once(&once, set_up);
    pthread_rwlock_rdlock(&gate);
    locale_t hosts_locale = uselocale(plain_locale());
    fegetenv(&hosts_mode);
    fesetenv(FE_DFL_ENV);

    int rc = memory_guard(function, context, &err);

    fesetenv(&hosts_mode);
    uselocale(hosts_locale);
    pthread_rwlock_unlock(&gate);
    pthread_setcancelstate(hosts_cancelling, NULL);
    if (rc < 0 && error) {
        error->code = err.code;
        snprintf(error->message, sizeof error->message, "%s", err.text);
    }
    return rc < 0 ? -1 : 0;
}

void *library_request(int (*function)(void *, struct error *), struct request request, struct ckptfs_error *error)
{
    return library_call(function, &request, error) < 0 ? NULL : request.result;
}

const char *ckptfs_version(void)
{
    return CKPTFS_VERSION;
}

void ckptfs_free(void *memory)
{
    free(memory);
}
