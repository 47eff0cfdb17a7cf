/* Shared by the fuzz targets. */
#pragma once

#include "tensor/tensor.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The input as a file, valid until the next call. */
struct window input_window(const uint8_t *data, size_t size);
/* Each reads the two ends through the gather. */
void read_tensor(struct tensor *tensor);
void read_array(const struct array *array);
