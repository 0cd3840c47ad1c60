/* Loads libfabric and the bundled providers into a program that knows nothing of them. One thread at a time. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "rstream/link/fabric/library.h"

/* libfabric with all the providers that it finds. */
enum reason loader_open_stock(struct library *library);
/* PATH_SOCKETS or PATH_RXD alone, which spares the start-up of every other provider. */
enum reason loader_open_bundled(struct library *library, enum path path);
/* The bundled providers are found from the place of the file that holds this code, or else of `library`. */
void loader_look_beside(const char *library);
/*
 * With no libfabric object open: unloads libfabric, and with it librdmacm, which keeps every device open that it has
 * used. False if something else holds it loaded.
 */
bool loader_drop_devices(void);
/* Likewise, for good, and the bundled providers too. */
void loader_unload(void);
