/* libsodium's two authenticated ciphers, in the form that rstream/protocol/seal.h takes. Service thread only. */
#pragma once

#include "rstream/protocol/seal.h"

/* With no lock held: loads libsodium, if that has not been done. */
bool ciphers_load(void);
/* NULL if it is not loaded, or this CPU cannot run it. */
const struct seal_cipher *ciphers_find(unsigned kind);
/* What this process allows on a trunk, as enum seal_kind. It loads nothing, and guesses until ciphers_load. */
unsigned ciphers_allowed(void);
