/* What the shim asks of CUDA. In a build without the toolkit, device_off.c implements it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The thread's GPU, or GRADBUS_HOST on a machine without one. */
int device_current(void);
/* Whether the address is in GPU or managed memory. */
bool device_holds(const void *address);
/* Whether the thread has a context, and so streams that mean something. */
bool device_is_active(void);
/* Whether the stream is being captured in a graph. */
bool device_is_capturing(void *stream);
/* Waits for all of that GPU's streams. */
void device_await_all(int ordinal);
/* These wait for the stream's work. */
int device_await(void *stream);
int device_read(int ordinal, void *to, const void *from, size_t bytes, void *stream);
