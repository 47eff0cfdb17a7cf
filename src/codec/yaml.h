/* One YAML document as plain values. Tags are ignored, so nothing is constructed. */
#pragma once

#include "codec/pickle_build.h"

/* Makes the value in the heap. Aliases share their values. Absent on failure; `name` goes into the error. */
struct value yaml_read(struct pickle *heap, const char *text, size_t length, const char *name, struct error *err);
