/* Chooses the provider and domain that will carry links from a local address. */
#pragma once

#include "rstream/link/fabric/address.h"
#include "rstream/link/fabric/library.h"

/* Hints that ask for all that a link needs, and admit every mode that it honours. The name may be NULL. */
struct fi_info *choice_hints(const struct library *library, const char *provider);
/* Whether a link fits the limits of what fi_getinfo returned for those hints. */
bool choice_is_usable(const struct fi_info *info);
/* The first offer that fits and owns the address, which the caller frees, or NULL. Frees the hints, which may be NULL.
 */
struct fi_info *choice_at(const struct library *library, struct fi_info *hints, const union address *local,
			  bool (*fits)(const struct fi_info *info));
/*
 * The best match, which the caller frees, or NULL. With `hardware`, providers over kernel sockets do not count. Without
 * `local`, any address will do that is not a loopback or link-local one.
 */
struct fi_info *choice_make(const struct library *library, const char *provider, bool hardware,
			    const union address *local);
