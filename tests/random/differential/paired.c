/* Steps in which both ends act at once, and those that move a stream between paths. */
#include "tests/random/differential/actor.h"

static bool can_carry(const struct side *from, const struct side *to)
{
	return from->open && to->open && !from->shut_write && !to->shut_read && !from->reset && !to->reset;
}

/* Whether bytes can flow from the leading end, and also toward it if that is asked for. */
static bool begin(const struct step *step, struct view *view, bool both_ways)
{
	bool ready = view_of(step, view);

	if (ready) {
		bool out = can_carry(view->near, view->far), in = can_carry(view->far, view->near);

		ready = both_ways ? out && in : view->leads ? out : in;
	}
	if (ready)
		note("done");
	return ready;
}

static void sometimes_hand_back(const struct view *view, uint64_t *dice)
{
	if (random_below(dice, 24) == 0)
		force_hand_back(view->fd);
}

static void give_all(const struct view *view, struct waiter *waiter, uint64_t length, uint64_t dice)
{
	enum write_way way = random_below(&dice, WRITE_WAYS);

	while (length) {
		size_t wanted = least(least(length, PATTERN_SPAN), length / 8 + random_size(&dice, PATTERN_SPAN));
		ssize_t result = give(view, way, wanted);

		if (result > 0)
			length -= result;
		else if (errno == EAGAIN && waiter->way != BY_BLOCKING)
			await(waiter);
		else
			give_up("%s gave %zd (%m)", write_ways[way], result);
		sometimes_hand_back(view, &dice);
	}
}

/* Long enough, at times, for the other end to stop spinning and sleep. */
static void dawdle(uint64_t *dice)
{
	if (random_below(dice, 2))
		pause_for(random_size(dice, 200) * MICROSECOND);
}

void step_transfer(const struct step *step)
{
	uint64_t dice = step->dice;
	struct view view;

	if (!begin(step, &view, false))
		return meet();
	uint64_t length = step->size + unread(&view);
	struct waiter waiter = waiter_open(step->way, view.fd, view.leads ? POLLOUT : POLLIN);

	meet();
	if (view.leads) {
		dawdle(&dice);
		give_all(&view, &waiter, step->size, dice);
	} else {
		take_all(&view, random_below(&dice, READ_WAYS), &waiter, length / 2, step->dice);
		sometimes_hand_back(&view, &dice);
		take_all(&view, random_below(&dice, READ_WAYS), &waiter, length - length / 2, step->dice);
	}
	waiter_close(&waiter);
}

void step_exchange(const struct step *step)
{
	uint64_t sizes = step->dice, dice = step->dice;
	struct view view;

	if (!begin(step, &view, true))
		return meet();
	uint64_t backlog = unread(&view);
	struct waiter waiter = waiter_open(step->way, view.fd, POLLIN);

	dice += view.leads;
	meet();
	take_all(&view, BY_READ, &waiter, backlog, dice);
	for (unsigned turn = 0; turn < 2 * step->size; turn++) {
		ssize_t length = random_size(&sizes, 2000);

		if (turn % 2 == view.leads)
			take_all(&view, random_below(&dice, READ_WAYS), &waiter, length, step->dice);
		else if (give(&view, random_below(&dice, WRITE_WAYS), length) != length)
			give_up("a short write (%m)");
		sometimes_hand_back(&view, &dice);
	}
	waiter_close(&waiter);
}

/* How much fits differs from path to path, so only the bytes and the wake-up are checked. */
void step_fill(const struct step *step)
{
	uint64_t dice = step->dice;
	struct view view;

	if (!begin(step, &view, false))
		return meet();
	struct waiter waiter = waiter_open(step->way ?: BY_EDGE, view.fd, view.leads ? POLLOUT : POLLIN);

	meet();
	if (view.leads && waiter.way == BY_EDGE)
		await(&waiter);
	while (view.leads && give(&view, BY_WRITE, PATTERN_SPAN) > 0)
		;
	if (view.leads && errno != EAGAIN)
		give_up("filling ended with %m");
	if (random_below(&dice, 4) == view.leads)
		force_hand_back(view.fd);
	meet();
	if (view.leads)
		await(&waiter);
	else
		take_all(&view, BY_READ, &waiter, unread(&view), dice);
	waiter_close(&waiter);
}

void step_urgent(const struct step *step)
{
	struct view view;
	char mark = '!';

	if (!begin(step, &view, false))
		return meet();
	uint64_t backlog = unread(&view);

	meet();
	if (view.leads) {
		note_result(send(view.fd, &mark, 1, MSG_OOB));
		note_result(give(&view, BY_WRITE, 1));
		return;
	}
	struct waiter waiter = waiter_open(BY_POLL, view.fd, POLLPRI);

	await(&waiter);
	note_result(recv(view.fd, &mark, 1, MSG_OOB));
	note("%c", mark);
	waiter.events = POLLIN;
	take_all(&view, BY_READ, &waiter, backlog + 1, step->dice);
	waiter_close(&waiter);
}

/* The following end reads all there is and goes to sleep; the leading one ends the stream. */
void step_wake(const struct step *step)
{
	uint64_t dice = step->dice;
	struct view view;

	if (!begin(step, &view, false))
		return meet();
	if (view.leads) {
		settle(&view);
		meet();
		dawdle(&dice);
		note_result(shutdown(view.fd, SHUT_WR));
		view.near->shut_write = true;
		await_refusal(&view);
		return;
	}
	struct waiter waiter = waiter_open(step->way, view.fd, POLLIN);
	uint64_t backlog = unread(&view);
	ssize_t result;

	meet();
	take_all(&view, BY_READ, &waiter, backlog, dice);
	while ((result = take(&view, BY_READ, 1)) < 0 && errno == EAGAIN)
		await(&waiter);
	note_result(result);
	waiter_close(&waiter);
}

static bool is_upgrading(int fd)
{
	return path_of(fd) == PATH_KERNEL && reason_of(fd) == REASON_UPGRADING;
}

/* An upgrade need not succeed: the tally of fast reads shows whether enough of them do. */
void step_upgrade(const struct step *step)
{
	/* The first one may have libfabric to load. */
	uint64_t deadline = clock_now() + (board->tally.upgrades ? 10 * MILLISECOND : 2 * SECOND);
	struct view view;
	bool wanted = view_of(step, &view) && view.far->open && path_of(view.fd) == PATH_KERNEL && force_busy(view.fd);

	self->upgrading = wanted && is_upgrading(view.fd);
	meet();
	for (unsigned tries = 1; !step->eager && self->upgrading && other->upgrading && clock_left(deadline); tries++) {
		pause_for(tries * 20 * MICROSECOND);
		self->upgrading = is_upgrading(view.fd);
	}
	board->tally.upgrades += wanted && path_of(view.fd) != PATH_KERNEL;
}

void step_hand_back(const struct step *step)
{
	struct view view;

	if (!view_of(step, &view))
		return;
	board->tally.hand_backs += path_of(view.fd) != PATH_KERNEL;
	force_hand_back(view.fd);
}
