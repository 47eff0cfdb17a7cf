/* Text files that the build puts into the program. A folder's meson.build makes a table of them, as mapping's does, and
 * its code declares `extern const struct embedded SYMBOL[]`. The last row of a table is all zeros. */
#pragma once

struct embedded {
    const char *name; /* without its folder */
    const char *text;
};
