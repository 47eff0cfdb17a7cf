/* The files that from_pretrained needs besides the weights. This header is private to src/export. */
#pragma once

#include "export/exporter.h"

/* The library that the assets are for, which decides what the weights' files must be called. */
enum hf_library { HF_TRANSFORMERS, HF_DIFFUSERS, HF_PEFT };

/* Adds the config, the tokenizer and the model's own code to hf/, and names the other files that lie beside them. */
enum hf_library hf_add_assets(struct export *export);

/* hf_names.c: refuses names that the model of this config, which may be NULL, would not load. */
void hf_check_names(struct export *export, const json_t *config);

/* hf_config.c: appends the text of a config.json with the dtype replaced, if `dtype` is not NULL, and without its
 * quantization_config if `unquantized`. All else stays as it was typed. The text must be valid JSON. */
void hf_edit_config(struct buffer *out, const char *text, const char *dtype, bool unquantized);
