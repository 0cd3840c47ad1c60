/* The keys that this process accepts now. Service thread only, except where a comment says otherwise. */
#pragma once

#include "rstream/peer/remote/key.h"

/* Empty unless the last refresh succeeded. */
extern struct keyring remote_keys;

/* Reads the key file again if half a second has passed. Returns why there is no key, if there is none. */
enum reason keyring_refresh(void);
bool keyring_has(const struct key *key);
/* Any thread, while there is no service thread: the process is about to give up what may let it read the file. */
void keyring_keep(void);
