/* The thread that makes the worker's NCCL launches, one at a time. A launch may wait for another
 * node, and the worker's main thread must go on answering that node meanwhile. */
#pragma once

/* Has the thread call `launch`, which gives a status. `argument` is not NULL. Waits for the last
 * launch first. */
int launcher_begin(int (*launch)(void *argument), void *argument);
/* Gives 1 if no launch with this argument is running, 0 if one is, or the failure of the last. */
int launcher_poll(const void *argument);
/* If the last launch had this argument: waits for it, and ends the thread until the next. */
void launcher_end(const void *argument);
