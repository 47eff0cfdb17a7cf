#include "fuse/direct_mmap.h"

#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 17)

void direct_mmap_prepare(struct server *server)
{
    (void)server;
}

bool direct_mmap_request(struct server *server, struct fuse_conn_info *connection)
{
    (void)server;
    return fuse_set_feature_flag(connection, FUSE_CAP_DIRECT_IO_ALLOW_MMAP);
}

#elif FUSE_VERSION >= FUSE_MAKE_VERSION(3, 14)

/* Debian 12 and Ubuntu 24.04 have a libfuse that does not know the flag, but that lets us do its reads and writes. So
 * the flag is looked for in the kernel's INIT request, and set in the reply. */
#include <sys/uio.h>
#include <unistd.h>

#include "base/checked.h"

/* These are from the kernel's protocol, which older headers lack. The places count bytes. */
enum { OPCODE_INIT = 26, EXTENDED = 1 << 30, ALLOW_MMAP = 1 << 4 };
enum { REQUEST_OPCODE = 4, REQUEST_FLAGS = 52, REQUEST_FLAGS2 = 56, REPLY_FLAGS = 12, REPLY_FLAGS2 = 32 };

static bool has_flag(const char *message, size_t place, uint32_t flag)
{
    return load_le(message + place, sizeof flag) & flag;
}

static void set_flag(char *message, size_t place, uint32_t flag)
{
    flag |= (uint32_t)load_le(message + place, sizeof flag);
    memcpy(message + place, &flag, sizeof flag);
}

static ssize_t read_request(int fd, void *bytes, size_t room, void *context)
{
    struct server *server = context;
    const char *request = bytes;
    ssize_t length = read(fd, bytes, room);
    if (length >= REQUEST_FLAGS2 + 4 && load_le(request + REQUEST_OPCODE, 4) == OPCODE_INIT)
        server->owes_mmap_flag =
            has_flag(request, REQUEST_FLAGS, EXTENDED) && has_flag(request, REQUEST_FLAGS2, ALLOW_MMAP);
    return length;
}

/* The kernel sends nothing more until INIT has been answered, so the next reply is that answer. */
static ssize_t write_reply(int fd, struct iovec *parts, int count, void *context)
{
    struct server *server = context;
    if (server->owes_mmap_flag && count == 2 && parts[1].iov_len >= REPLY_FLAGS2 + 4) {
        set_flag(parts[1].iov_base, REPLY_FLAGS, EXTENDED);
        set_flag(parts[1].iov_base, REPLY_FLAGS2, ALLOW_MMAP);
        server->owes_mmap_flag = false;
    }
    return writev(fd, parts, count);
}

void direct_mmap_prepare(struct server *server)
{
    static const struct fuse_custom_io CALLS = {.read = read_request, .writev = write_reply};
    fuse_session_custom_io(server->session, &CALLS, fuse_session_fd(server->session));
}

bool direct_mmap_request(struct server *server, struct fuse_conn_info *connection)
{
    (void)connection;
    return server->owes_mmap_flag;
}

#else

void direct_mmap_prepare(struct server *server)
{
    (void)server;
}

bool direct_mmap_request(struct server *server, struct fuse_conn_info *connection)
{
    (void)server, (void)connection;
    return false;
}

#endif
