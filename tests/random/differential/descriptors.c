/* Steps that change, copy and close descriptors, and those that start and end processes. */
#include <linux/sockios.h>
#include <spawn.h>
#include <sys/syscall.h>

#include "tests/random/differential/actor.h"

enum { FIRST_COPY = 40, ALL_SLOTS = (1 << SLOTS) - 1 };

void await_refusal(const struct view *view)
{
	while (view->near->shut_read && view->near->shut_write && !(kernel_events(view->fd) & POLLRDHUP))
		pause_for(20 * MICROSECOND);
}

void step_shutdown(const struct step *step)
{
	static const int ways[] = { SHUT_RD, SHUT_WR, SHUT_RDWR, SHUT_WR };
	struct view view;

	if (!view_of(step, &view))
		return;
	settle(&view);
	note_result(shutdown(view.fd, ways[step->way]));
	view.near->shut_read |= ways[step->way] != SHUT_WR;
	view.near->shut_write |= ways[step->way] != SHUT_RD && !view.near->reset;
	await_refusal(&view);
}

static bool outlives(const struct end *end, unsigned connection, unsigned closing)
{
	for (unsigned i = 0; i < SLOTS; i++)
		if (!(closing & 1 << i) && end->slots[i].fd >= 0 && end->slots[i].connection == connection)
			return true;
	return false;
}

static bool closes_with_reset(const struct side *near, const struct side *far)
{
	bool over = near->reset || (near->shut_write && far->shut_write);

	return !over && (near->lingerless || far->sent > near->consumed);
}

/* What a close sends depends on what has arrived, and an RST overtakes bytes that are still on their way. */
void before_closing(const struct end *closer, unsigned slots)
{
	for (const struct slot *slot = self->slots; slot < self->slots + SLOTS; slot++) {
		struct view view = view_of_slot(slot);

		if (slot->fd < 0 || outlives(closer, slot->connection, slots))
			continue;
		if (closer == self || (view.far->open && closes_with_reset(view.far, view.near)))
			settle(&view);
	}
	meet();
}

void after_closing(struct slot *slot)
{
	struct view view = view_of_slot(slot);

	slot->fd = -1;
	if (view.fd < 0 || outlives(self, view.connection, 0))
		return;
	if (closes_with_reset(view.near, view.far))
		view.far->reset = true;
	else if (!view.near->reset)
		view.near->shut_write = true;
	view.near->open = false;
}

void step_close(const struct step *step)
{
	struct slot *slot = &self->slots[step->slot];
	int fd = slot->fd;

	before_closing(&board->ends[step->end], 1 << step->slot);
	if (self != &board->ends[step->end] || fd < 0)
		return;
	delete_spent_watches(fd);
	note_result(step->way == 0 ? close(fd) : step->way == 1 ? close_range(fd, fd, 0) : syscall(SYS_close, fd));
	after_closing(slot);
	if (fd >= FIRST_COPY)
		note_result(write(fd, "", 1));
}

static int copy_to(int fd, int target, unsigned way)
{
	if (way < 2)
		return way ? dup3(fd, target, O_CLOEXEC) : dup2(fd, target);
	int copy = MUST(way == 2 ? dup(fd) : fcntl(fd, F_DUPFD_CLOEXEC, FIRST_COPY + SLOTS));
	int result = dup3(copy, target, O_CLOEXEC);

	MUST(close(copy));
	return result;
}

void step_duplicate(const struct step *step)
{
	unsigned index = (step->slot + 1 + step->dice % (SLOTS - 1)) % SLOTS;
	struct slot *source = &self->slots[step->slot], *target = &self->slots[index];

	before_closing(&board->ends[step->end], 1 << index);
	if (self != &board->ends[step->end] || source->fd < 0)
		return;
	int fd = target->fd < 0 ? FIRST_COPY + (int)index : target->fd;

	delete_spent_watches(fd);
	CHECK(copy_to(source->fd, fd, step->way) == fd);
	note("to %u", index);
	after_closing(target);
	*target = (struct slot){ fd, source->connection };
}

static void note_option(int fd, int name)
{
	int value[2] = { -1, -1 };
	socklen_t size = sizeof(value);

	note_result(getsockopt(fd, SOL_SOCKET, name, value, &size));
	note("%d,%d", value[0], value[1]);
}

void step_option(const struct step *step)
{
	struct view view;
	int value = -1;

	if (!view_of(step, &view))
		return;
	settle(&view);
	switch (step->way) {
	case 0:
		return note_option(view.fd, SO_ERROR);
	case 1:
		view.near->lingerless = step->dice % 4;
		MUST(setsockopt(view.fd, SOL_SOCKET, SO_LINGER, &(struct linger){ view.near->lingerless, 0 },
				sizeof(struct linger)));
		return note_option(view.fd, SO_LINGER);
	case 2:
		set_option(view.fd, SOL_SOCKET, SO_KEEPALIVE, step->dice % 2);
		return note_option(view.fd, SO_KEEPALIVE);
	case 3:
		set_option(view.fd, SOL_SOCKET, SO_SNDBUF, 150000 + step->dice % 50000);
		return note_option(view.fd, SO_SNDBUF);
	default:
		note_result(ioctl(view.fd, SIOCATMARK, &value));
		return note("%d", value);
	}
}

void step_nonblocking(const struct step *step)
{
	int wanted = step->dice % 3 != 0;
	struct view view;

	if (!view_of(step, &view))
		return;
	if (step->way)
		MUST(ioctl(view.fd, FIONBIO, &wanted));
	else
		set_nonblocking(view.fd, wanted);
	view.near->nonblocking = wanted;
	note("%#x", fcntl(view.fd, F_GETFL));
}

/* The descriptor comes back under its old number, as one that the library has not seen made. */
static void pass_to_self(int fd)
{
	int ends[2];

	delete_spent_watches(fd);
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	send_descriptor(ends[0], fd);
	int copy = receive_descriptor(ends[1]);

	MUST(dup3(copy, fd, O_CLOEXEC));
	close(copy);
	close(ends[0]);
	close(ends[1]);
}

static void spawn_true(void)
{
	pid_t child;

	CHECK(posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){ "true", NULL }, (char *[]){ NULL }) == 0);
	note("%d", reap(child));
}

static void read_through_stdio(const struct view *view)
{
	FILE *file = fdopen(MUST(dup(view->fd)), "r");

	CHECK(file && setvbuf(file, NULL, _IONBF, 0) == 0);
	if (unread(view))
		note("%d", fgetc(file) - *pattern_at(view->near->consumed++));
	note_result(fclose(file));
}

void step_escape(const struct step *step)
{
	struct view view;

	if (!view_of(step, &view))
		return;
	settle(&view);
	note("done");
	switch (step->way) {
	case 0:
		return pass_to_self(view.fd);
	case 1:
		return read_through_stdio(&view);
	case 2:
		note_result(ioctl(view.fd, FIOASYNC, &(int){ 1 }));
		return note_result(ioctl(view.fd, FIOASYNC, &(int){ 0 }));
	case 3:
		MUST(fcntl(view.fd, F_SETFD, 0));
		return spawn_true();
	default:
		return note_result(setuid(getuid()));
	}
}

static _Noreturn void close_all_and_leave(bool closing)
{
	for (unsigned i = 0; closing && i < SLOTS; i++)
		close(self->slots[i].fd);
	_exit(0);
}

void step_bystander(const struct step *step)
{
	if (step->way == 3)
		return spawn_true();
	/* NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork): as Python does */
	pid_t child = step->way == 2 ? vfork() : fork();

	if (child == 0)
		close_all_and_leave(step->way);
	/* NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
	note("%d", reap(MUST(child)));
}

static _Noreturn void leave(const struct step *step)
{
	note("done");
	if (step->way)
		_exit(0);
	exit(0);
}

/* An end that has exited once has no descriptors, and its turns are taken by a process that must stay. */
static bool is_alive(void)
{
	return outlives(self, 0, 0) || outlives(self, 1, 0);
}

void step_exit(const struct step *step)
{
	before_closing(&board->ends[step->end], ALL_SLOTS);
	if (self != &board->ends[step->end] || !is_alive())
		return;
	for (unsigned i = 0; i < SLOTS; i++)
		after_closing(&self->slots[i]);
	leave(step);
}

/* The child waits for its parent's end, as its own closes would not be the last ones before. */
void step_daemon(const struct step *step)
{
	pid_t parent = getpid();

	if (!is_alive())
		return;
	if (MUST(fork()))
		leave(step);
	while (getppid() == parent)
		pause_for(50 * MICROSECOND);
}

void step_exec(const struct step *step)
{
	if (!is_alive())
		return;
	delete_spent_watches(ANY_FD);
	for (unsigned i = 0; i < SLOTS; i++)
		fcntl(self->slots[i].fd, F_SETFD, 0);
	if (self->set >= 0) {
		MUST(fcntl(self->set, F_SETFD, 0));
		MUST(fcntl(self->bell, F_SETFD, 0));
	}
	note("done");
	exec_actor(step->way == 0);
}
