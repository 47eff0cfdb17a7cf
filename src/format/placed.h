/* Pickled tensors that know their place in a larger one: DTensor, ShardedTensor and the formats' own classes. */
#pragma once

#include "codec/torchsave.h"
#include "format/saved.h"

/* Whether the value is one of those, or an ordinary tensor. */
bool placed_is_tensor(struct value value);
/* Makes a claim on the item for each local shard of such a value. */
int placed_claim(struct saved *saved, struct item *item, int rank, struct torchsave *save, struct value value,
                 struct error *err);

/* The local tensor of a DTensor, whatever its class; absent for any other value. */
struct value placed_dtensor_local(struct value value);
/* Returns false if a DTensor's placements do not give the box of its local tensor. */
bool placed_dtensor_box(struct torchsave *save, struct value value, struct shape *whole, struct box *box);
