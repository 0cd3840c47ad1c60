/* The keys that this process accepts now. Service thread only, except where a comment says otherwise. */
#pragma once

#include "rstream/peer/remote/key.h"

/* Reads the key file again if half a second has passed. Returns why there is no key, if there is none. */
enum reason keyring_refresh(void);
/* Refreshes them too. There may be none. */
const struct keyring *keyring_current(void);

/* These are for any thread, while there is no service thread. */

/* The process is about to confine itself, and may lose sight of the file. It and its children keep the keys. */
void keyring_keep(void);
/* The process may have changed its user, groups or capabilities. If so the keys are wiped, and must be read anew. */
void keyring_review(void);
/* It will never need them again. */
void keyring_wipe(void);

/* In a fork child. */
void keyring_forget(void);
