/* XXH3-128, in hex as xxh128sum prints it. */
#pragma once

#include "store/fileset.h"
#include "tensor/region.h"

enum { DIGEST_SIZE = 33 }; /* with the terminator */

/* Of the region's bytes. `done`, if not NULL, counts them as they are read. */
int digest_region(const struct region *region, char digest[DIGEST_SIZE], _Atomic uint64_t *done, struct error *err);

/* Tells one save of these files from another without reading it all, and without times or inodes, which a copy
 * changes: it covers each file's name, its size, its end (where a zip has its CRCs) and blocks spread over the rest.
 * Overlays record this, so it must never change. */
int digest_fingerprint(const char *root, const strings *names, char digest[DIGEST_SIZE], struct error *err);
