/*
 * Sockets that travel by SCM_RIGHTS. The sender stays on the kernel. The receiver may leave it once the socket's stamps
 * show that its only holder sent it once, straight to this Unix socket, and has since closed it.
 */
#pragma once

#include <sys/socket.h>

#include "rstream/socket/table.h"

/* Outside the guard, keeping errno: before a message is sent on the channel, and after one has come. */
void passing_note_send(int channel, const struct msghdr *message);
void passing_note_receipt(int channel, const struct msghdr *message, int flags);
