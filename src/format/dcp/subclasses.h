/* DCP's metadata describes a tensor subclass as a dense tensor. Only its chunks show that it is not one. */
#pragma once

#include "format/saved.h"

/* Replaces each such tensor, among the keys from `first_key` on, by claims for its parts. Fails only past a limit. */
int dcp_open_subclasses(struct saved *saved, size_t first_key, struct error *err);
