/* Whole modules, pickled or scripted, unfold into the keys of their state_dict(). */
#pragma once

#include "format/unfold.h"

/* The child that holds a module's other tensors, such as its non-persistent buffers, under their dotted names. */
#define MODULE_ATTRIBUTES "$attributes"

bool module_is(struct unfolder *unfolder, struct value value);
int module_unfold(struct unfolder *unfolder, struct value module, struct item *item, int depth, struct error *err);
