/* Pickled tensors that know their place in a larger one: DTensor, ShardedTensor and the formats' own classes. */
#pragma once

#include "codec/torchsave.h"
#include "format/saved.h"

/* Whether the value is one of those, or an ordinary tensor. */
bool placed_is_tensor(struct value value);
/* Makes a claim on the item for each local shard of such a value. */
int placed_claim(struct saved *saved, struct item *item, int rank, struct torchsave *save, struct value value,
                 struct error *err);
