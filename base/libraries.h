/* Libraries that are opened at run time. The system's come first. The wheel carries copies under
 * names of its own, which are reached through an empty library that links to each.
 *
 * These functions give NULL, and set the last error, if there is neither.
 */
#pragma once

enum { LEAST_UCX_MINOR = 13 };

/* The system's has the modules for RDMA. It is passed over only if it is too old. */
void *library_open_ucx(void);
void *library_open_microhttpd(void);
/* The wheel has no copy: its TLS library must get the system's security updates. */
void *library_open_curl(void);
