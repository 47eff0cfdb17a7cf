/* Megatron keeps its schedule in its groups and counts it in samples. The rest of a conversion knows torch's forms. */
#pragma once

#include "convert/report.h"
#include "model/model.h"

/* Gives the run as a torch trainer would have saved it: with plain groups, and with the state of a LambdaLR under
 * extra/scheduler. The caller drops it. The template may be NULL. */
const struct model *from_megatron(const struct model *source, const struct model *template,
                                  struct report *report) NEVER_NULL;
/* Counts as carried those of its extras whose loss is none: the record of its layout, and empty states of modules. */
void megatron_forgive(const struct model *source, struct report *report);
