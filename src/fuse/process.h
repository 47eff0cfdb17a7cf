/* What /proc says of the process behind a request. All are false where it cannot be seen. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* A request names its thread. Gives the thread itself where /proc does not say more. */
pid_t process_of_thread(pid_t thread);
/* It is exiting because of a signal. */
bool process_was_killed(pid_t pid);
bool process_is_running(pid_t pid);
bool process_is_called(pid_t pid, const char *name);
/* Whether it has a shared, writable mapping of the file with this inode number. */
bool process_has_mapped(pid_t pid, ino_t file);
/* Whether the call that it is in makes a folder of this name. */
bool process_is_making_folder(pid_t pid, const char *name);
