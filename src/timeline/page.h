/* One HTML file that draws a run, or a checkpoint, and needs nothing else. page.html, page.css and page.js are its
 * text. */
#pragma once

#include "timeline/timeline.h"

/* Every page starts with this. */
#define PAGE_START "<!doctype html>\n<!-- Written by ckptfs. -->\n"

/* Parameters by steps. `verdict` is the sentence under the title. */
void page_of_timeline(const struct timeline *timeline, const char *verdict, struct buffer *out);
/* Parameters by states. It measures the tensors, and leaves out those that cannot be read. */
void page_of_checkpoint(const struct model *model, const entry_list *tensors, struct progress *progress,
                        struct buffer *out);
