/* Chooses a provider and a device that has only FI_EP_RDM endpoints. */
#pragma once

#include "rstream/link/fabric/library.h"

/* The best match, which the caller frees, or NULL. Without a name, only the providers of NICs count. */
struct fi_info *choice_make_rdm(const struct library *library, const char *provider, const union address *local);
