/* Shared by the fuzz targets. */
#pragma once

#include "codec/array.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The input as a file, valid until the next call. */
struct window input_window(const uint8_t *data, size_t size);
/* Reads the two ends of an array through the gather. */
void read_array(const struct array *array);
