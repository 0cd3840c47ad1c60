/*
 * A keeper is a small process that watches fenced anchors in place of this one, which is about to exec, exit or give up
 * its thread. Their writers are silent, and have left bytes in shared memory. When a writer replays them, the keeper
 * takes the fence down; when it dies, the keeper replays them itself or refills the anchor. Then the keeper ends.
 */
#pragma once

#include "rstream/peer/peer.h"
#include "rstream/session/session.h"

/* With the stream's lock: puts it on the list for the next keeper. */
bool keeper_add(const struct session *session, struct peer *peer);
/* Starts a keeper for the listed streams, if there are any. Failing that, it resets them. */
void keeper_start(void);
/* The program has not gone after all, and needs no keeper that waits for that. */
void keeper_dismiss(void);
/* In a fork child. */
void keeper_forget(void);
