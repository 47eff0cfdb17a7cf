/* A mapping reads the page cache without asking us, so changed pages must be dropped from outside. Doing that from
 * a handler can deadlock with reads in flight; this thread holds no lock while it tells the kernel. */
#include <time.h>

#include "fuse/server.h"

enum { POLL_MS = 200, PATIENCE_MS = 1000 };

static struct timespec in_ms(int64_t ms)
{
    int64_t then = wall_clock_ns() + ms * 1000000;
    return (struct timespec){then / 1000000000, then % 1000000000};
}

static void drop_if_changed(struct server *server, struct inode *inode)
{
    struct node node;
    struct error ignored;
    char *path = inode_path(server, inode_number(server, inode), NULL);
    bool found = tree_resolve(server->tree, path, 0, &node, &ignored) == 0;
    int64_t time = found ? node_time(&node) : 0;
    pthread_mutex_lock(&server->lock);
    bool changed = found && inode->incarnation == incarnation_of(&node) && inode->cached_time != time && !inode->stage;
    pthread_mutex_unlock(&server->lock);
    if (changed)
        fuse_lowlevel_notify_inval_inode(server->session, inode_number(server, inode), 0, 0);
    pthread_mutex_lock(&server->lock);
    if (changed)
        inode->cached_time = time;
    inode_count_open_locked(server, inode, -1);
    inode_settle_locked(server, inode);
    pthread_mutex_unlock(&server->lock);
    node_release(&node);
    free(path);
}

/* Of a single checkpoint: the time of its overlay's last commit. A run's steps are looked at every time. */
static int64_t latest_change(struct server *server)
{
    struct checkpoint *checkpoint = server->tree->top->checkpoint;
    if (!checkpoint)
        return monotonic_ns();
    model_drop(overlay_model(checkpoint->overlay));
    return overlay_changed_ns(checkpoint->overlay);
}

void *watch(void *argument)
{
    struct server *server = argument;
    int64_t seen = -1;
    pthread_mutex_lock(&server->lock);
    while (!server->stopping) {
        struct timespec deadline = in_ms(POLL_MS);
        if (server->answered == server->asked)
            pthread_cond_timedwait(&server->wake, &server->lock, &deadline);
        uint64_t round = server->asked;
        bool idle = server->open_files.count == 0;
        pthread_mutex_unlock(&server->lock);
        int64_t latest = idle ? seen : latest_change(server);
        inodes open = {0};
        pthread_mutex_lock(&server->lock);
        for (size_t i = 0; (latest != seen || round != server->answered) && i < server->open_files.count; i++)
            if (!server->open_files.at[i]->export.subtree && server->open_files.at[i]->cached_time)
                vec_push(&open, server->open_files.at[i]);
        vec_each (inode, &open)
            inode_count_open_locked(server, *inode, 1);
        pthread_mutex_unlock(&server->lock);
        vec_each (inode, &open)
            drop_if_changed(server, *inode);
        vec_free(&open);
        seen = latest;
        pthread_mutex_lock(&server->lock);
        server->answered = round;
        pthread_cond_broadcast(&server->swept);
    }
    pthread_mutex_unlock(&server->lock);
    return NULL;
}

void watcher_catch_up(struct server *server)
{
    struct timespec deadline = in_ms(PATIENCE_MS);
    pthread_mutex_lock(&server->lock);
    uint64_t round = ++server->asked;
    pthread_cond_signal(&server->wake);
    while (server->answered < round && pthread_cond_timedwait(&server->swept, &server->lock, &deadline) == 0)
        continue;
    pthread_mutex_unlock(&server->lock);
}
