#include "rstream/peer/meet/visit.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"
#include "rstream/peer/foreign.h"

/* Each holds a descriptor. Visitors cannot take the room of our own calls. */
enum { MOST_CALLS = 8, MOST_VISITORS = 24 };

static const uint64_t VISIT_TIMEOUT = 3 * SECOND, SHORTEST_STAY = 50 * MILLISECOND, FIRST_SHUN = 20 * MILLISECOND;

/* For all connections together, or each new one would give its guesses anew. */
enum { GUESSES_AT_ONCE = 256 };
static const uint64_t GUESS_EVERY = 10 * SECOND;

struct visit {
	enum exchange_kind awaited; /* 0 when it is free */
	int fd;
	struct source source;
	struct timer timeout;
	uint64_t began;
	bool is_guess; /* it has had our answer, and has not confirmed */
	struct meeting *meeting;
	struct meeting_place place;
	struct exchange exchange;
};

static struct visit visits[MOST_CALLS + MOST_VISITORS];
static struct meeting_identity identity;
static bool has_identity;
static uint64_t forgiven_at; /* when the wrong proofs so far no longer count */

static void count_wrong_proof(void)
{
	forgiven_at = most(forgiven_at, clock_now()) + GUESS_EVERY;
	peer_handlers->count_wrong_proof();
}

bool visits_allow_guess(const struct meeting *meeting)
{
	return meeting->guesses < MEETING_GUESSES && forgiven_at < clock_now() + GUESSES_AT_ONCE * GUESS_EVERY;
}

bool visits_prepare(void)
{
	if (!has_identity)
		has_identity =
			crypto_random(&identity.scalar, sizeof identity.scalar) && exchange_make_identity(&identity);
	return has_identity;
}

static void end(struct visit *visit)
{
	if (!visit->awaited)
		return;
	loop_schedule(&visit->timeout, NEVER);
	if (visit->fd >= 0)
		loop_unwatch(visit->fd);
	loop_silence(&visit->source);
	foreign_hang_up(&visit->fd);
	if (visit->is_guess)
		count_wrong_proof();
	explicit_bzero(visit, sizeof *visit);
}

/* A free one, or else the oldest if that has had its time, so that those who say nothing hold nobody up for long. */
static struct visit *find_room(struct visit *first, size_t count)
{
	struct visit *oldest = first;

	for (struct visit *visit = first; visit < first + count; visit++) {
		if (!visit->awaited)
			return visit;
		if (visit->began < oldest->began)
			oldest = visit;
	}
	return clock_now() - oldest->began > (first == visits ? VISIT_TIMEOUT / 4 : SHORTEST_STAY) ? oldest : NULL;
}

bool visits_are_crowded(void)
{
	return !find_room(visits, MOST_CALLS);
}

bool visits_include(const struct meeting *meeting)
{
	for (size_t i = 0; i < ARRAY_LENGTH(visits); i++)
		if (visits[i].meeting == meeting)
			return true;
	return false;
}

void visits_end(const struct meeting *meeting)
{
	for (size_t i = 0; i < ARRAY_LENGTH(visits); i++)
		if (visits[i].meeting == meeting)
			end(&visits[i]);
}

void visits_forget(void)
{
	if (has_identity)
		explicit_bzero(visits, sizeof visits);
	explicit_bzero(&identity, sizeof identity);
	has_identity = false;
}

static bool say(const struct visit *visit, const struct exchange_message *message)
{
	return sys(sendto, visit->fd, message, sizeof *message, MSG_NOSIGNAL) == sizeof *message;
}

static bool make_setting(const struct visit *visit, struct exchange_setting *setting)
{
	*setting = (struct exchange_setting){ &identity, &visit->meeting->secret, .place = visit->place };
	return crypto_random(&setting->random, sizeof setting->random);
}

/* The end that called makes the mailbox, as on any channel of this host. */
static void become_channel(struct visit *visit)
{
	struct ucred who = { 0 };

	sys(getsockopt, visit->fd, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){ sizeof who });
	loop_unwatch(visit->fd);

	struct peer *peer = peer_open_local(visit->fd, &who, !visit->meeting->connector);

	visit->fd = -1;
	if (!peer)
		return;
	if (peer_admit(peer)) {
		peer->kind = PEER_MET;
		peer->name = visit->exchange.peer_name;
	} else {
		lock(&peer->lock);
		peer_break(peer);
		unlock(&peer->lock);
	}
}

static void note_proof(const struct visit *visit)
{
	visit->meeting->proven = true;
	visit->meeting->peer_name = visit->exchange.peer_name;
	visit->meeting->token = visit->exchange.token;
	visit->meeting->blame = REASON_NONE;
}

static void finish(struct visit *visit, bool keep)
{
	struct meeting *meeting = visit->meeting;

	if (keep)
		become_channel(visit);
	end(visit);
	meeting_note_proven(meeting);
}

static void hear_hello(struct visit *visit, const struct exchange_message *hello)
{
	struct meeting *meeting = meeting_find_waiting(hello->head.prefix, hello->head.slot);
	struct exchange_setting setting;
	struct exchange_message answer;

	visit->meeting = meeting;
	if (meeting && visits_allow_guess(meeting) && make_setting(visit, &setting) &&
	    exchange_answer(&visit->exchange, &setting, hello, &answer) && say(visit, &answer)) {
		/* A visitor that guessed wrong need not say so, so it counts until it has confirmed. */
		meeting->guesses++;
		meeting->blame = REASON_WRONG_PROOF;
		visit->awaited = EXCHANGE_CONFIRMATION;
		visit->is_guess = true;
	} else {
		end(visit);
	}
	explicit_bzero(&setting, sizeof setting);
}

static void hear_answer(struct visit *visit, const struct exchange_message *answer)
{
	struct meeting *meeting = visit->meeting;

	if (!exchange_take_answer(&visit->exchange, &identity, answer)) {
		count_wrong_proof();
		meeting->guesses++;
		meeting->blame = REASON_WRONG_PROOF;
		meeting->shunned_until[visit->exchange.hello.head.slot] =
			clock_now() + (FIRST_SHUN << meeting->guesses);
		end(visit);
		return;
	}
	note_proof(visit);

	bool keep = !meeting_peer(meeting);
	struct exchange_message confirmation = exchange_confirm(&visit->exchange, keep);

	if (say(visit, &confirmation))
		finish(visit, keep);
	else
		end(visit);
}

static void hear_confirmation(struct visit *visit, const struct exchange_message *confirmation)
{
	if (!exchange_is_confirmed(&visit->exchange, confirmation)) {
		end(visit);
		return;
	}
	visit->meeting->guesses--;
	visit->is_guess = false;
	note_proof(visit);
	finish(visit, confirmation->head.keep);
}

static void turn_away(struct visit *visit, enum reason why)
{
	struct exchange_message refusal = exchange_refusal();

	if (why == REASON_VERSION && visit->meeting)
		visit->meeting->blame = why;
	else if (why == REASON_VERSION)
		say(visit, &refusal);
	end(visit);
}

static void on_ready(struct source *source, uint32_t events)
{
	struct visit *visit = container_of(source, struct visit, source);
	struct {
		struct exchange_message message;
		char excess;
	} inbox;
	int fd;
	long length = foreign_receive(visit->fd, &inbox, sizeof inbox, &fd);

	(void)events;
	foreign_close(&fd);
	if (length == -EAGAIN)
		return;

	enum reason fault = exchange_check(&inbox.message, length > 0 ? length : 0, visit->awaited);

	if (fault)
		turn_away(visit, fault);
	else if (visit->awaited == EXCHANGE_HELLO)
		hear_hello(visit, &inbox.message);
	else if (visit->awaited == EXCHANGE_ANSWER)
		hear_answer(visit, &inbox.message);
	else
		hear_confirmation(visit, &inbox.message);
}

static void on_timeout(struct timer *timer)
{
	end(container_of(timer, struct visit, timeout));
}

static bool start(struct visit *visit, int fd, struct meeting_place place, enum exchange_kind awaited)
{
	if (visit)
		end(visit);
	if (!visit || loop_watch(fd, EPOLLIN, &visit->source)) {
		foreign_hang_up(&fd);
		return false;
	}
	*visit = (struct visit){ awaited, fd, { on_ready }, { .fire = on_timeout }, clock_now(), .place = place };
	loop_schedule(&visit->timeout, visit->began + VISIT_TIMEOUT);
	return true;
}

void visit_call(int fd, struct meeting_place place, struct meeting *meeting, unsigned slot)
{
	struct visit *visit = find_room(visits, MOST_CALLS);
	struct exchange_setting setting;

	if (!start(visit, fd, place, EXCHANGE_ANSWER))
		return;
	visit->meeting = meeting;
	if (!make_setting(visit, &setting) || !exchange_begin(&visit->exchange, &setting, slot) ||
	    !say(visit, &visit->exchange.hello))
		end(visit);
	explicit_bzero(&setting, sizeof setting);
}

void visit_receive(int fd, struct meeting_place place)
{
	start(find_room(visits + MOST_CALLS, MOST_VISITORS), fd, place, EXCHANGE_HELLO);
}
