/* Hands back all the streams of the process, for a while or for good. */
#include "rstream/socket/process.h"

#include "rstream/base/clock.h"
#include "rstream/base/fault.h"
#include "rstream/base/log.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/peer/fdinfo.h"
#include "rstream/peer/remote/keyring.h"
#include "rstream/stream/status_table.h"
#include "rstream/stream/timers.h"
#include "rstream/wait/service.h"

/* How long silent peers are awaited before their streams are given up, and a free descriptor before a call fails. */
static const uint64_t PEER_PATIENCE = SECOND, DESCRIPTOR_PATIENCE = 500 * MILLISECOND;

void process_pin_descriptor(int fd, enum reason reason)
{
	if (!table_peek(fd) || !table_is_active())
		return;
	table_in_vfork_child();
	PROCESS_GUARDED(files_pin(fd, reason));
}

void process_pin_all(enum reason reason)
{
	service_forbid(reason);
	service_suspend(reason, clock_now() + PEER_PATIENCE, STOP_OR_ABANDON);
	for_each_locked_stream(stream)
		stream_pin(stream, reason);
	service_resume();
}

/* A service thread that is loading a library cannot end before the caller goes on, so it stays suspended. */
static void pin_all_amid_loading(enum reason reason)
{
	service_forbid(reason);
	for_each_locked_stream(stream)
		stream_begin_pin(stream, reason);

	bool stopped = service_suspend(reason, clock_now() + PEER_PATIENCE, STOP_OR_ABANDON_LATER);

	for_each_locked_stream(stream)
		stream_await_release(stream, NEVER);
	if (stopped)
		service_resume();
}

static void stop_engine(enum reason reason)
{
	process_pin_all(reason);
	/* Destructors that we brought in make system calls, which the filter may punish at exit. */
	if (!service_is_running() && !guard_in_handler())
		fabric_unload();
	keyring_wipe();
	fdinfo_give_up();
	log_trace(NULL, "every stream stays on the kernel: %s", reason_words(reason));
	fault_stop();
	table_open = false;
	table_for_each(fd, file)
		table[fd] = NULL;
	table_end = 0;
	status_table_fall_silent();
}

/* Those that outlast the service thread. */
static void close_kept_descriptors(void)
{
	status_table_hide();
	fdinfo_give_up();
}

static void hand_back(enum reason reason, enum hand_back extent)
{
	switch (extent) {
	case STREAMS_UNTIL_RESUME:
		service_suspend(reason, clock_now() + OVERDUE_AFTER, STOP_OR_PARK);
		break;
	case STREAMS_FOR_GOOD:
		process_pin_all(reason);
		break;
	case STREAMS_FOR_GOOD_AMID_LOADING:
		pin_all_amid_loading(reason);
		break;
	case DESCRIPTORS_SOON:
	case DESCRIPTORS_NOW:
		close_kept_descriptors();
		service_retire(reason, extent == DESCRIPTORS_NOW ? DESCRIPTOR_PATIENCE : 0);
		break;
	case DESCRIPTORS_UNTIL_RESUME:
		service_suspend(reason, clock_now() + PEER_PATIENCE, STOP_OR_ABANDON);
		close_kept_descriptors();
		break;
	case EVERYTHING_FOR_GOOD:
		stop_engine(reason);
		break;
	}
}

bool process_hand_back(enum reason reason, enum hand_back extent)
{
	if (!table_is_active() || table_in_vfork_child())
		return false;
	PROCESS_GUARDED(hand_back(reason, extent));
	return true;
}

void process_resume(void)
{
	IF_ACTIVE(service_resume());
}

void process_keep_thread(void)
{
	if (table_end)
		IF_ACTIVE(service_stay());
}

void process_claim_all(void)
{
	IF_ACTIVE(for_each_locked_stream(stream) stream_claim(stream));
}
