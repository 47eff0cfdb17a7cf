/* Builds again the lists, dicts and plain values that a state dict had, from the templates of catalog/naming.h. */
#pragma once

#include "export/exporter.h"

/* The templates that a view can fill. It does not change once made. */
struct structures {
    json_t *model, *states, *options; /* as in the catalog, but `model` has the view's names */
    struct map members;               /* by their paths in the catalog */
};

/* Becomes the export's plan, and notes what cannot be built. `carries` is as for export_check. */
void structures_plan(struct export *export, unsigned carries);
/* Writes pairs into an open dict, one for each template. */
void structures_write(struct torch_writer *writer, const struct structures *structures, const json_t *templates,
                      bool tuples);
