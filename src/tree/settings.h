/* How to read a checkpoint: the options that every command takes. They outlive all that is opened with them. */
#pragma once

#include "export/export.h"
#include "export/form.h"
#include "index/index.h"
#include "overlay/overlay.h"

struct named_view {
    const char *name, *text;
};

struct settings {
    const char *state; /* a resolved folder, or NULL */
    struct naming_options naming;
    struct overlay_options overlay;
    struct export_options exports;
    VEC(struct named_view) views;
    enum form form; /* that tensors are listed in */
    bool read_only;
};
