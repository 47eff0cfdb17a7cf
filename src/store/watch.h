/* Asks the kernel whether a file has been written to, which its times cannot show if the writer puts them back. Only
 * writers on this machine are seen. Safe from any thread. */
#pragma once

#include <stdbool.h>

/* Nothing is watched until this is called. Watches slow the end of a process, so they suit only a long-lived one. */
void watches_enable(void);

/* NULL if the file cannot be watched. */
struct watch *watch_start(const char *path);
/* Whether the file has been written to, or closed by a writer, since the watch started. False for NULL. */
bool watch_saw_write(struct watch *watch);
void watch_end(struct watch *watch);
