/* Tells from a file's first and last bytes what it is, or what happened to it. */
#pragma once

#include "store/window.h"

enum content { CONTENT_OTHER, CONTENT_ZIP, CONTENT_LEGACY_TORCH, CONTENT_PICKLE, CONTENT_SAFETENSORS, CONTENT_TAR };

/* CONTENT_OTHER also if it cannot be read. */
enum content sniff_content(struct window window);
/* Where an everyday accident explains why a file could not be parsed, replaces the error by that. Returns -1. */
int sniff_explain(struct window window, struct error *err);
