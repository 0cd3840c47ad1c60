/* The service thread: started by the first busy stream, and ended with the last. No lock is held in these calls. */
#pragma once

#include "rstream/stream/stream.h"

/* What the layer above does when a thread of the program first needs the service, and when the service has ended. */
void owner_service_wanted(void);
void owner_service_ended(void);

/* Starts the thread if need be, and keeps it until the release. Returns why it cannot be had. */
enum reason service_acquire(void);
void service_release(void);
/* Between those two, with the stream's lock. */
void service_enroll(struct stream *stream);
/* With a stream's lock: has the thread make biased locks possible, which would hold up the program. */
void service_want_bias(struct stream *stream);

/* What becomes of the thread when a silent peer keeps streams from settling until the deadline. */
enum stop_mode {
	STOP_OR_STAY, /* it runs on */
	STOP_OR_PARK, /* it ends; a new one takes up its streams and descriptors at the resume */
	STOP_OR_ABANDON, /* it ends, and the streams do without, or are reset */
};

/* Hands every stream back and ends the thread, which cannot start again until service_resume. False if it runs on. */
bool service_suspend(enum reason reason, uint64_t deadline, enum stop_mode mode);
/* The process is about to vanish while the thread runs on: tells that to the streams that are closed but linger. */
void service_settle_closed(void);
/* Only keeps streams from growing busy, until a resume of its own. */
void service_pause(enum reason reason);
void service_resume(void);
/* For a process that is about to lose the right to start threads. */
void service_stay(void);
void service_dismiss(void);
/* No stream upgrades from now on. */
void service_forbid(enum reason reason);
enum reason service_ban(void);

bool service_has_run(void);
bool service_is_running(void);
bool service_is_this_thread(void);
bool service_is_stopping(void);
/* In a fork child. */
void service_forget(void);
