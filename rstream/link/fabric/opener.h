/* Turns a transport and a local address into an open domain, or into the reason why there is none. */
#pragma once

#include "rstream/base/settings.h"
#include "rstream/link/fabric/domain.h"

/* The caller returns the domain to the heap of its library. */
enum reason opener_create(struct domain **domain, const struct transport *transport, const union address *local,
			  int wait_set);
/* What 0 or a negative error from this domain or its endpoints means to a stream. */
enum reason opener_reason(const struct domain *domain, int error);
bool opener_uses_libfabric(const struct transport *transport);
/* Whether the host's devices have changed since libfabric listed them, or since a transport was refused. */
bool opener_is_out_of_date(void);
/* With no domain open that uses libfabric: it is loaded anew for the next one. */
void opener_start_afresh(void);
/* Inside linker_load_ahead: loads the transport's provider, if that is a bundled one. */
void opener_load_ahead(const struct transport *transport);
/* With no domain open; none can be opened afterwards. */
void opener_unload(void);
/* In a fork child. */
void opener_forget(void);
