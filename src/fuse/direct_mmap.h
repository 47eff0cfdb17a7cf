/* Direct I/O doubles the rate of a read and spares a second copy in the page cache. But the kernel refuses shared
 * mappings of such files, which np.load(mmap_mode="r") needs, unless the daemon opts in. Linux offers that from 6.6. */
#pragma once

#include "fuse/operations.h"

/* Call it between mounting and serving. */
void direct_mmap_prepare(struct server *server);
/* Call it from `init`. Returns whether the kernel will allow such mappings. */
bool direct_mmap_request(struct server *server, struct fuse_conn_info *connection);
