/* Reads the configuration again, and applies what can change while the daemon runs. */
#pragma once

struct server;

/* Changes nothing if it fails. */
int reload(struct server *server);
