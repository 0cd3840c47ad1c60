/* A connection in the folder whose exchange is not finished: the I/O under meeting.c. */
#pragma once

#include "rstream/peer/meet/meeting.h"

/* What a visit asks of meeting.c: the accepting end that waits under this name, or NULL. */
struct meeting *meeting_find_waiting(uint16_t prefix, unsigned slot);
/* And what it tells: the exchange has succeeded, and the visit is over. */
void meeting_note_proven(struct meeting *meeting);

/* Makes this process's identity, unless it has one. It must have returned true before a visit starts. */
bool visits_prepare(void);
/* Whether another call would be one too many for now. */
bool visits_are_crowded(void);
/* Whether this connection, and the process, can afford another wrong proof. */
bool visits_allow_guess(const struct meeting *meeting);
bool visits_include(const struct meeting *meeting);
/* Ends those of a meeting; with NULL, those that have yet to say which they are for. */
void visits_end(const struct meeting *meeting);
void visits_forget(void);

/* Both take over the descriptor. */
void visit_call(int fd, struct meeting_place place, struct meeting *meeting, unsigned slot);
void visit_receive(int fd, struct meeting_place place);
