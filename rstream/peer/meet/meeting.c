#include "rstream/peer/meet/meeting.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/space.h"
#include "rstream/base/sys.h"
#include "rstream/peer/local.h"
#include "rstream/peer/meet/visit.h"
#include "rstream/peer/remote/handshake.h"

enum { BUCKETS = 256, ACCEPT_BATCH = 8, SALT_SECRET = 32 };

static const uint64_t CROWDED_RETRY = 2 * MILLISECOND, SWEEP_EVERY = 10 * SECOND, SODIUM_RETRY = SECOND;
/* A proof has this long to lead to a link, before the two ends meet again. */
static const uint64_t PROOF_PATIENCE = 100 * MILLISECOND;

static void on_knock(struct source *source, uint32_t events);

/* The folder is open, and the listener is in it, only while some meeting is present. */
static struct hall {
	LIST_HEAD(, meeting) buckets[BUCKETS]; /* by prefix */
	int folder;
	unsigned present;
	struct folder_listener listener;
	uint64_t sweep_at;
} hall = { .folder = -1, .listener.fd = -1 };
static struct source knocks = { on_knock };

bool meeting_is_wanted(void)
{
	for (unsigned i = 0; settings.meet[0] && i < settings.transport_count; i++)
		if (settings.transports[i].path == PATH_SHM)
			return true;
	return false;
}

static void close_listener(void)
{
	if (hall.listener.fd < 0)
		return;
	folder_unlink(hall.folder, &hall.listener.name, &hall.listener);
	local_drop_listener(&hall.listener.fd, &knocks);
	visits_end(NULL);
}

static void on_knock(struct source *source, uint32_t events)
{
	(void)source, (void)events;
	for (int i = 0; i < ACCEPT_BATCH; i++) {
		int fd = local_accept(hall.listener.fd, &(struct ucred){ 0 });

		if (fd < 0) {
			if (fd != -EAGAIN)
				close_listener();
			return;
		}
		visit_receive(fd, hall.listener.place);
	}
}

static int open_listener(void)
{
	if (hall.listener.fd >= 0 && folder_leads_to(hall.folder, &hall.listener.name, &hall.listener))
		return 0;
	close_listener();

	int error = folder_listen(hall.folder, &hall.listener) ?: loop_watch(hall.listener.fd, EPOLLIN, &knocks);

	if (error)
		close_listener();
	return error;
}

static int enter(struct meeting *meeting, uint64_t now)
{
	if (hall.folder < 0)
		hall.folder = folder_open(settings.meet);
	if (hall.folder < 0)
		return hall.folder;
	hall.present += !meeting->present;
	meeting->present = true;
	if (now >= hall.sweep_at) {
		folder_sweep(hall.folder);
		hall.sweep_at = now + SWEEP_EVERY;
	}
	return 0;
}

static void leave(struct meeting *meeting)
{
	if (!meeting->present)
		return;
	if (meeting->slot >= 0) {
		struct folder_name name = folder_name_of(meeting->secret.prefix, meeting->slot);

		folder_unlink(hall.folder, &name, &hall.listener);
	}
	meeting->slot = -1;
	meeting->present = false;
	loop_schedule(&meeting->retry, NEVER);
	visits_end(meeting);
	if (--hall.present == 0) {
		close_listener();
		hidden_close(&hall.folder);
	}
}

/* Takes the first free name of its prefix, unless it still has one. With none free it tries again later. */
static int wait_in_folder(struct meeting *meeting)
{
	struct folder_name name = folder_name_of(meeting->secret.prefix, meeting->slot);
	int error = open_listener();

	if (error || (meeting->slot >= 0 && folder_leads_to(hall.folder, &name, &hall.listener)))
		return error;
	meeting->slot = -1;
	for (unsigned slot = 0; slot < FOLDER_SLOTS; slot++) {
		name = folder_name_of(meeting->secret.prefix, slot);
		error = folder_link(hall.folder, &hall.listener, &name);
		if (!error)
			meeting->slot = (int)slot;
		if (error != -EEXIST)
			return error;
	}
	return 0;
}

/* Calls at the next name in turn that has a listener, so that a silent one does not hide the others. */
static int call(struct meeting *meeting)
{
	if (visits_include(meeting))
		return 0;
	if (visits_are_crowded()) {
		loop_schedule(&meeting->retry, clock_now() + CROWDED_RETRY);
		return 0;
	}
	for (unsigned i = 0; i < FOLDER_SLOTS; i++) {
		unsigned slot = (meeting->next_slot + i) % FOLDER_SLOTS;
		struct folder_name name = folder_name_of(meeting->secret.prefix, slot);
		struct meeting_place place;
		int fd = clock_now() < meeting->shunned_until[slot] ? -1 : folder_call(hall.folder, &name, &place);

		if (fd == -EMFILE)
			return fd;
		if (fd >= 0) {
			meeting->next_slot = slot + 1;
			visit_call(fd, place, meeting, slot);
			break;
		}
	}
	return 0;
}

static void on_retry(struct timer *timer)
{
	call(container_of(timer, struct meeting, retry));
}

struct meeting *meeting_find_waiting(uint16_t prefix, unsigned slot)
{
	struct meeting *meeting;

	LIST_FOREACH(meeting, &hall.buckets[prefix % BUCKETS], entry)
	if (meeting->secret.prefix == prefix && meeting->slot == (int)slot)
		return meeting;
	return NULL;
}

void meeting_note_proven(struct meeting *meeting)
{
	struct peer *peer = meeting_peer(meeting);

	meeting->proven_at = clock_now();
	leave(meeting);
	if (peer)
		meeting->met(meeting, peer);
}

/* A library that is missing is not looked for at every attempt. */
static bool has_sodium(uint64_t now)
{
	static uint64_t retry_at;

	if (now >= retry_at && cpace_load())
		return true;
	if (now >= retry_at)
		retry_at = now + SODIUM_RETRY;
	return false;
}

static enum reason serve(struct meeting *meeting, uint64_t now)
{
	if (!visits_allow_guess(meeting) && !visits_include(meeting))
		return REASON_WRONG_PROOF;
	if (!space_allow(SPACE_HEAP))
		return REASON_MEMORY;
	if (!has_sodium(now) || !visits_prepare())
		return REASON_NO_SODIUM;

	int error = enter(meeting, now);

	if (!error && !meeting->source)
		return REASON_NO_PROOF;
	if (!error)
		error = meeting->connector ? call(meeting) : wait_in_folder(meeting);
	if (sys_lacks_descriptors(error))
		return REASON_DESCRIPTORS;
	return error && error != -EAGAIN ? REASON_MEET_FOLDER : REASON_NONE;
}

enum reason meeting_attempt(struct meeting *meeting, uint64_t now)
{
	if (meeting->proven_at && now < meeting->proven_at + PROOF_PATIENCE)
		return REASON_NONE;

	enum reason obstacle = serve(meeting, now);

	if (obstacle)
		leave(meeting);
	return obstacle;
}

static void list(struct meeting *meeting)
{
	LIST_INSERT_HEAD(&hall.buckets[meeting->secret.prefix % BUCKETS], meeting, entry);
}

void meeting_begin(struct meeting *meeting, bool connector, void (*met)(struct meeting *, struct peer *))
{
	meeting->connector = connector;
	meeting->listed = true;
	meeting->met = met;
	meeting->slot = -1;
	meeting->proven_at = 0;
	meeting->retry.fire = on_retry;
	list(meeting);
}

void meeting_end(struct meeting *meeting)
{
	if (!meeting->listed)
		return;
	leave(meeting);
	LIST_REMOVE(meeting, entry);
	meeting->listed = false;
}

static void learn(struct meeting *meeting, enum secret_source source, const struct meeting_secret *secret)
{
	if (!meeting->listed || (meeting->source == source && !memcmp(&meeting->secret, secret, sizeof *secret)))
		return;
	leave(meeting);
	LIST_REMOVE(meeting, entry);
	meeting->source = source;
	meeting->secret = *secret;
	meeting->proven = false;
	meeting->proven_at = 0;
	list(meeting);
}

void meeting_learn_syn(struct meeting *meeting, const struct syn_marks *marks)
{
	if (!marks || meeting->source == SECRET_FROM_KEY)
		return;

	struct meeting_secret secret = { .prefix = marks->sequence >> 16 };

	memcpy(secret.password, marks, sizeof *marks);
	learn(meeting, SECRET_FROM_SYN, &secret);
}

void meeting_learn_session(struct meeting *meeting, const struct remote_session *session, const struct tuple *tuple)
{
	struct connection_name name = connection_name_of(tuple, meeting->connector);
	const struct key *key = meeting->connector ? &session->send_key : &session->receive_key;
	struct meeting_secret secret;

	crypto_hash(&secret, sizeof secret, key, SALT_SECRET, &name, sizeof name);
	learn(meeting, SECRET_FROM_KEY, &secret);
}

bool meeting_was_with(const struct meeting *meeting, const struct peer *peer)
{
	return meeting->proven && peer->kind == PEER_MET &&
	       !memcmp(&peer->name, &meeting->peer_name, sizeof peer->name);
}

struct peer *meeting_peer(const struct meeting *meeting)
{
	struct peer *peer = peer_first();

	while (peer && (!meeting_was_with(meeting, peer) || peer->deaf))
		peer = peer->next;
	return peer;
}

struct meeting *meeting_find(const struct peer *peer, uint64_t token, bool connector)
{
	struct meeting *meeting;

	LIST_FOREACH(meeting, &hall.buckets[token % BUCKETS], entry)
	if (meeting->token == token && meeting->connector == connector && meeting_was_with(meeting, peer))
		return meeting;
	return NULL;
}

void meeting_forget(void)
{
	if (!settings.meet[0])
		return;
	hall = (struct hall){ .folder = -1, .listener.fd = -1 };
	visits_forget();
}
