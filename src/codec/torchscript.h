/* The modules of a TorchScript archive. Its pickle gives each module's attributes alike, and only the source text
 * beside it says which are parameters and buffers. That text is searched, never run. */
#pragma once

#include "codec/torchsave.h"

/* Whether the value is an object of a class that the archive declares as a module. */
bool torchscript_is_module(struct torchsave *save, struct value value);
/* Whether that attribute of a module is a parameter or a buffer, and so in its state dict. */
bool torchscript_is_weight(struct torchsave *save, struct value module, const char *attribute);
