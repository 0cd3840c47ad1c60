/*
 * The folder of FABSOCK_MEET, which strangers may write too. No name in it is followed as a link or trusted to stay.
 * A process has one listening socket there, and a hard link to it for each connection that waits for its peer.
 * Functions that return an int return a negative errno when they fail.
 */
#pragma once

#include "rstream/peer/meet/exchange.h"

/* How many connections with one prefix can wait at a time. */
enum { FOLDER_SLOTS = 4, FOLDER_NAME_SIZE = 32 };

struct folder_name {
	char text[FOLDER_NAME_SIZE];
};

struct folder_listener {
	int fd;
	struct folder_name name;
	struct meeting_place place;
};

struct folder_name folder_name_of(uint16_t prefix, unsigned slot);

/* Returns a hidden descriptor for the folder, if this process may write it. */
int folder_open(const char *path);
/* Removes the sockets that dead processes have left, as far as this user may. */
void folder_sweep(int folder);

int folder_listen(int folder, struct folder_listener *listener);
/* Gives the listener this name too. -EEXIST when a living process has it, or it cannot be cleared. */
int folder_link(int folder, const struct folder_listener *listener, const struct folder_name *name);
/* Whether the name still leads to the listener. */
bool folder_leads_to(int folder, const struct folder_name *name, const struct folder_listener *listener);
/* Removes the name if it does. */
void folder_unlink(int folder, const struct folder_name *name, const struct folder_listener *listener);

/* Returns a hidden socket that is connected to the one of this name, and tells which file that was. */
int folder_call(int folder, const struct folder_name *name, struct meeting_place *place);
