/* What happens when memory runs out.
 *
 * An allocation that fails does not return. It jumps to the innermost memory_guard of its thread, which then returns
 * ENOMEM. On the way it runs what was registered with unwind_push since that guard began: locks are released, files
 * are unpinned and transactions are rolled back. Memory that only the abandoned frames knew of is lost.
 *
 * Two rules keep that safe. State that outlives the guard must be valid at every allocation, or be repaired by an
 * undo. And a function that a library calls back must not allocate, unless it has a guard of its own. Jansson's
 * allocator is the one exception: Jansson holds no lock, and allocates before it changes a value. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* What memory_guard returns after a jump. */
#define OUT_OF_MEMORY (-ENOMEM)

/* Returns the function's result, or OUT_OF_MEMORY with `err` filled. Guards may be nested. */
int memory_guard(int (*function)(void *context, struct error *err), void *context, struct error *err);
/* Whether the thread is within a guard. */
bool memory_is_guarded(void);
/* Jumps to the innermost guard. It is a bug, and aborts, if the thread has none. */
_Noreturn void out_of_memory(void);

/* Until the matching unwind_pop on this thread, a jump past this point first calls undo(thing). Undos run newest
 * first, while the abandoned frames are still there, so `thing` may be on the stack. They may be popped in any order.
 * A NULL undo makes a guard by hand: its thing is a jmp_buf that setjmp has filled, and the jump pops it. */
void unwind_push(void (*undo)(void *thing), void *thing);
void unwind_pop(void (*undo)(void *thing), void *thing);
