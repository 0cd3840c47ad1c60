/* The service thread: started by the first busy stream, and ended with the last. No lock is held in these calls. */
#pragma once

#include "rstream/base/loop.h"
#include "rstream/base/reason.h"

/* What the layer above has the thread for. */
struct service_client {
	void (*wanted)(void); /* a thread of the program is about to acquire it */
	bool (*open)(void); /* the loop has opened */
	void (*stop)(void); /* on the thread: it is to be rid of every stream */
	void (*close)(void); /* the loop has closed */
	void (*ended)(void); /* and no thread can see the service running any more */
};

extern const struct service_client *service_client;

/* Starts the thread if need be, and keeps it until the release. Returns why it cannot be had. */
enum reason service_acquire(void);
void service_release(void);
/* Keeps it longer, for one that has acquired it. Only the thread itself drops such a hold. These take no lock. */
void service_hold(void);
void service_drop(void);
/* With a hold: has the thread make biased locks possible, which would hold up the program. */
void service_want_bias(void);
/* Posts the job if the thread runs. */
bool service_post(struct job *job);

/* What becomes of the thread when a silent peer keeps streams from settling until the deadline. */
enum stop_mode {
	STOP_OR_STAY, /* it runs on */
	STOP_OR_PARK, /* it ends; a new one takes up its streams and descriptors at the resume */
	STOP_OR_ABANDON, /* it ends, and the streams do without, or are reset */
	STOP_OR_ABANDON_LATER, /* the same, for a caller that may hold a lock that the thread needs first */
};

/* Hands every stream back and ends the thread, which cannot start again until service_resume. False if it runs on. */
bool service_suspend(enum reason reason, uint64_t deadline, enum stop_mode mode);
/* Has the thread hand every stream back and then end, however long the peers take. Waits so long at most, once. */
void service_retire(enum reason reason, uint64_t patience);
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
bool service_is_stopping(void);
bool service_is_abandoning(void);
enum reason service_stop_reason(void);
/* In a fork child. */
void service_forget(void);
