/* Steps that ask which descriptors are ready. */
#include <sys/eventfd.h>

#include "tests/random/differential/actor.h"

enum { BELL = MAX_WATCHES, MOST_SPARE_EDGES = 50 };

static uint32_t random_events(uint64_t *dice)
{
	static const uint32_t usual[] = { POLLIN, POLLIN, POLLIN | POLLOUT, POLLIN | POLLOUT | POLLRDHUP, POLLRDHUP };

	if (random_below(dice, 3))
		return usual[random_below(dice, ARRAY_LENGTH(usual))];
	return random_next(dice) & (POLLIN | POLLPRI | POLLOUT | POLLRDHUP | POLLRDNORM | POLLWRNORM);
}

void step_poll(const struct step *step)
{
	struct pollfd entries[SLOTS + 1];
	uint64_t dice = step->dice;

	for (unsigned i = 0; i < SLOTS; i++)
		entries[i] = (struct pollfd){ self->slots[i].fd, random_events(&dice), -1 };
	entries[SLOTS] = (struct pollfd){ self->set < 0 ? -1 : self->bell, POLLIN, -1 };
	settle_all();
	note_result(step->way == 0   ? poll(entries, SLOTS + 1, 0)
		    : step->way == 1 ? ppoll(entries, SLOTS + 1, &(struct timespec){ 0, dice % 2 }, NULL)
				     : __poll_chk(entries, SLOTS + 1, 0, sizeof(entries)));
	for (unsigned i = 0; i <= SLOTS; i++)
		note("%#x/%#x", entries[i].revents, entries[i].events);
}

void step_select(const struct step *step)
{
	uint64_t dice = step->dice;
	fd_set sets[3] = { 0 };
	int count = 0;

	for (unsigned i = 0; i < 3 * SLOTS; i++) {
		int fd = self->slots[i / 3].fd;

		if (fd >= 0 && random_below(&dice, 3)) {
			FD_SET(fd, &sets[i % 3]);
			count = most(count, fd + 1);
		}
	}
	settle_all();
	note_result(step->way ? pselect(count, &sets[0], &sets[1], &sets[2], &(struct timespec){ 0 }, NULL)
			      : select(count, &sets[0], &sets[1], &sets[2], &(struct timeval){ 0 }));
	for (unsigned i = 0; i < 3 * SLOTS; i++)
		if (self->slots[i / 3].fd >= 0 && FD_ISSET(self->slots[i / 3].fd, &sets[i % 3]))
			note("%u:%s", i / 3, i % 3 == 0 ? "read" : i % 3 == 1 ? "write" : "except");
}

/* A child's new set would be gone with it. */
static bool have_set(const struct step *step)
{
	if (self->set < 0 && step->place != IN_CHILD) {
		self->set = MUST(epoll_create1(EPOLL_CLOEXEC));
		self->bell = MUST(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
		MUST(epoll_ctl(self->set, EPOLL_CTL_ADD, self->bell,
			       &(struct epoll_event){ EPOLLIN, { .u64 = BELL } }));
	}
	return self->set >= 0;
}

/* The kernel keeps an entry until the socket's last descriptor is closed, whichever one added it. */
static bool is_live(const struct watch *watch)
{
	return watch->used && self->sides[watch->connection].open;
}

static struct watch *find_watch(const struct view *view)
{
	struct watch *spare = NULL;

	for (struct watch *watch = self->watches; watch < self->watches + MAX_WATCHES; watch++) {
		if (!is_live(watch))
			spare = spare ?: watch;
		else if (watch->fd == view->fd && watch->connection == view->connection)
			return watch;
	}
	return spare;
}

/*
 * The kernel cannot be given a one-shot that has fired, so only the process and descriptor that added it know of it.
 * The manual lists that, and scripts delete such entries before they would show it.
 */
void delete_spent_watches(int fd)
{
	for (struct watch *watch = self->watches; watch < self->watches + MAX_WATCHES; watch++) {
		bool reachable = false;

		for (const struct slot *slot = self->slots; slot < self->slots + SLOTS; slot++)
			reachable |= slot->fd == watch->fd && slot->connection == watch->connection;
		if (is_live(watch) && watch->spent && reachable && (fd == ANY_FD || fd == watch->fd)) {
			MUST(epoll_ctl(self->set, EPOLL_CTL_DEL, watch->fd, NULL));
			watch->used = false;
		}
	}
}

void step_watch(const struct step *step)
{
	static const uint32_t modes[] = { 0, 0, EPOLLET, EPOLLET, EPOLLONESHOT, EPOLLET | EPOLLONESHOT };
	static const int explicit[] = { EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL };
	uint64_t dice = step->dice;
	struct watch *watch;
	struct view view;

	if (!view_of(step, &view) || !have_set(step) || !(watch = find_watch(&view)))
		return;
	if (step->place == IN_CHILD && is_live(watch) && watch->spent)
		return;
	int operation = step->way >= 4 ? explicit[step->way - 4] : explicit[is_live(watch)];
	struct epoll_event event = { random_events(&dice), { .u64 = watch - self->watches } };

	event.events |= modes[random_below(&dice, ARRAY_LENGTH(modes))];
	int result = epoll_ctl(self->set, operation, view.fd, &event);

	note_result(result);
	note("#%d=%#x", (int)(watch - self->watches), event.events);
	if (result == 0)
		*watch = (struct watch){ .used = operation != EPOLL_CTL_DEL,
					 .changed = true,
					 .fd = view.fd,
					 .connection = view.connection,
					 .events = event.events };
}

static struct view view_of_watch(const struct watch *watch)
{
	return view_of_slot(&(struct slot){ -1, watch->connection });
}

static bool is_edge(const struct watch *watch)
{
	return (watch->events & (EPOLLET | EPOLLONESHOT)) == EPOLLET;
}

enum { READING = EPOLLIN | EPOLLRDNORM };

static bool has_news_to_read(const struct watch *watch)
{
	struct view view = view_of_watch(watch);
	bool is_news = !is_edge(watch) || watch->changed || watch->saw_sent != view.far->sent;

	return is_live(watch) && !watch->spent && watch->events & READING && unread(&view) && is_news;
}

/* The kernel gives more edges than these, but a program cannot count on them. */
static bool is_owed_an_edge(const struct watch *watch)
{
	struct view view = view_of_watch(watch);
	bool ended = finished(&view) && !watch->saw_finish && !view.near->reset && !view.near->shut_read;

	return watch->changed || has_news_to_read(watch) || (view.near->reset && !watch->saw_reset) ||
	       (ended && watch->events & (EPOLLIN | EPOLLRDHUP));
}

/* Adds what the set reports to `masks`, and returns which entries it reported. */
static unsigned gather(const struct step *step, int timeout, uint32_t masks[])
{
	struct epoll_event events[2 * MAX_WATCHES];
	struct timespec limit = clock_timespec(timeout * MILLISECOND);
	unsigned reported = 0;
	sigset_t none;

	sigemptyset(&none);
	int count = step->way == 0   ? epoll_wait(self->set, events, ARRAY_LENGTH(events), timeout)
		    : step->way == 1 ? epoll_pwait(self->set, events, ARRAY_LENGTH(events), timeout, &none)
				     : epoll_pwait2(self->set, events, ARRAY_LENGTH(events), &limit, NULL);

	for (int i = 0; i < MUST(count); i++) {
		uint64_t index = events[i].data.u64;

		if (index > BELL || reported & 1 << index || !events[i].events)
			give_up("entry %#lx is unknown, empty or reported twice", (unsigned long)index);
		reported |= 1 << index;
		masks[index] |= events[i].events;
	}
	return reported;
}

static void gather_news(const struct step *step, uint32_t masks[])
{
	uint64_t deadline = clock_now() + board->patience * MILLISECOND;

	for (unsigned i = 0; i < MAX_WATCHES; i++) {
		const struct watch *watch = &self->watches[i];

		while (has_news_to_read(watch) && !(masks[i] & (watch->events & EPOLLONESHOT ? ~0U : READING))) {
			gather(step, board->patience, masks);
			if (!clock_left(deadline))
				give_up("entry %u never reported its bytes", i);
		}
	}
}

static void check_edges_end(const struct step *step, unsigned edges)
{
	uint32_t masks[BELL + 1] = { 0 };

	for (unsigned round = 0; edges &= gather(step, 0, masks); round++)
		if (round == MOST_SPARE_EDGES)
			give_up("edges %#x are reported for ever", edges);
	for (unsigned i = 0; i < MAX_WATCHES; i++)
		if (masks[i] && self->watches[i].spent)
			give_up("one-shot %u fired again", i);
}

void step_epoll(const struct step *step)
{
	uint32_t masks[BELL + 1] = { 0 };
	unsigned edges = 0;

	if (!have_set(step))
		return;
	if (step->eager)
		gather_news(step, masks);
	settle_all();
	gather(step, 0, masks);
	/* During an upgrade, news of the anchor's bytes comes by the service thread: late, but it must come. */
	gather_news(step, masks);
	note("bell:%#x", masks[BELL]);
	for (unsigned i = 0; i < MAX_WATCHES; i++) {
		struct watch *watch = &self->watches[i];
		struct view view = view_of_watch(watch);
		bool edge = is_live(watch) && is_edge(watch), once = watch->events & EPOLLONESHOT;

		/* A one-shot that fires before things have settled reports what had arrived by then. */
		if (masks[i] && once && step->eager)
			note("#%u:fired", i);
		else if (masks[i] && (!edge || is_owed_an_edge(watch)))
			note("#%u:%#x", i, masks[i]);
		edges |= edge << i;
		watch->spent |= once && masks[i];
		watch->changed = false;
		watch->saw_sent = view.far->sent;
		watch->saw_finish = finished(&view);
		watch->saw_reset = view.near->reset;
	}
	if (step->dice % 2)
		check_edges_end(step, edges);
}

void step_bell(const struct step *step)
{
	eventfd_t count;

	if (have_set(step))
		note_result(step->way ? eventfd_read(self->bell, &count) : eventfd_write(self->bell, 1));
}

void step_nest(const struct step *step)
{
	struct epoll_event event = { EPOLLIN, { 0 } };
	bool has_edges = false;
	int result;

	if (!have_set(step))
		return;
	for (unsigned i = 0; i < MAX_WATCHES; i++)
		has_edges |= is_live(&self->watches[i]) && is_edge(&self->watches[i]);
	settle_all();
	if (step->way) {
		int outer = MUST(epoll_create1(EPOLL_CLOEXEC));

		MUST(epoll_ctl(outer, EPOLL_CTL_ADD, self->set, &event));
		result = epoll_wait(outer, &event, 1, 0);
		close(outer);
	} else {
		result = poll(&(struct pollfd){ self->set, POLLIN, 0 }, 1, 0);
	}
	if (!has_edges)
		note_result(result);
}
