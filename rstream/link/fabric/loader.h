/* Loads libfabric and the bundled providers into a program that knows nothing of them. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "rstream/link/fabric/library.h"

/* Whether it is a bundled provider that needs no libfabric: PATH_SOCKETS, or PATH_RXD with no carrier named. */
bool loader_is_standalone(enum path path);
enum reason loader_open_standalone(struct library *library, enum path path);
/* In a fork child. */
void loader_forget(void);

/* After linker_enter, one thread at a time: libfabric with all the providers that it finds; or rxd over one of them. */
enum reason loader_open_stock(struct library *library);
enum reason loader_open_layered_rxd(struct library *library);
/*
 * With no libfabric object open: unloads libfabric, and with it librdmacm, and closes the devices that they leave open.
 * False if something else holds librdmacm loaded.
 */
bool loader_drop_devices(void);
/* Likewise, for good. */
void loader_unload(void);
