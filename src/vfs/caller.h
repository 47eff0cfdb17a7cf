/* The three facts about a caller that a FUSE request does not carry, taken from /proc. No other file asks about a
 * caller. docs/priming.md says which guarantees rest on them, and what holds without them.
 *
 * A request names its thread by an id in the daemon's PID namespace. The id is 0 if the thread has none there. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* The process that the thread belongs to, or 0 if that cannot be seen. */
pid_t caller_process(pid_t thread);
/* Whether the thread is exiting because a signal has ended its process. It is false if that cannot be seen. */
bool caller_was_killed(pid_t thread);

enum system_call {
    CALL_UNKNOWN, /* The daemon may not see it, as under Yama's ptrace_scope. */
    CALL_MKDIR,
    CALL_EXCLUSIVE_CREATE, /* It is an open with O_CREAT and O_EXCL. */
    CALL_OTHER,
};

/* The system call in which the thread waits for the daemon's answer. */
enum system_call caller_system_call(pid_t thread);
