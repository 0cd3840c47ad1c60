/* What steps are written with. */
#pragma once

#include "tests/random/differential/script.h"

extern struct board *board;
extern struct end *self, *other;
extern _Atomic unsigned broken_pipes;

/* A step's connection, as this end sees it. In a paired step, the end that the step names leads. */
struct view {
	int fd;
	unsigned connection;
	struct side *near, *far;
	bool leads;
};

/* False when this end, or the leading one, has no descriptor for it. */
bool view_of(const struct step *step, struct view *view);
struct view view_of_slot(const struct slot *slot);

static inline uint64_t unread(const struct view *view)
{
	return view->far->sent - view->near->consumed;
}

/* Whether the far end's FIN has arrived or is on its way. */
static inline bool finished(const struct view *view)
{
	return view->far->shut_write;
}

void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void note_result(long result);
/* Notes something that TCP never does, and gives the script up. */
_Noreturn void give_up(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* In a paired step: waits until the other end has come as far. Both read the model before it, and change it after. */
void meet(void);
/* Waits until all that the far end did has arrived. */
void settle(const struct view *view);
void settle_all(void);
/* After both shutdowns. Until the link is handed back, late bytes are taken where the kernel would send an RST. */
void await_refusal(const struct view *view);
_Noreturn void exec_actor(bool preloaded);

/* Checked reads and writes that keep the model. */
ssize_t take(const struct view *view, enum read_way way, size_t length);
ssize_t give(const struct view *view, enum write_way way, size_t length);
void take_all(const struct view *view, enum read_way way, struct waiter *waiter, uint64_t length, uint64_t dice);
void await(struct waiter *waiter);

/* Both ends call before_closing, and then the closing one calls after_closing for each slot. */
void before_closing(const struct end *closer, unsigned slots);
void after_closing(struct slot *slot);

enum { ANY_FD = -2 };
void delete_spent_watches(int fd);

typedef void step_function(const struct step *step);
step_function step_write, step_read, step_peek, step_empty, step_queued, step_low_water, step_interrupt;
step_function step_transfer, step_exchange, step_fill, step_urgent, step_wake, step_upgrade, step_hand_back;
step_function step_poll, step_select, step_watch, step_epoll, step_bell, step_nest;
step_function step_shutdown, step_close, step_duplicate, step_option, step_nonblocking, step_escape;
step_function step_bystander, step_exit, step_daemon, step_exec;
