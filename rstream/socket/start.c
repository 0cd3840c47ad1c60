/* Starts the engine, and gives the streams what they need from this layer. */
#include <stdlib.h>

#include "rstream/base/crypto.h"
#include "rstream/base/linker.h"
#include "rstream/base/log.h"
#include "rstream/base/off_switch.h"
#include "rstream/link/fabric/opener.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/invitation.h"
#include "rstream/socket/poll.h"
#include "rstream/socket/process.h"
#include "rstream/stream/service_list.h"
#include "rstream/stream/status_table.h"
#include "rstream/wait/service.h"

enum reason (*process_find_obstacle)(void);

static _Atomic bool exit_hooked;

static void load_transports(void)
{
	for (unsigned i = 0; i < settings.transport_count; i++)
		opener_load_ahead(&settings.transports[i]);
	if (settings.meet[0] || transport_any_can_leave_host())
		crypto_load();
}

static void on_service_wanted(void)
{
	enum reason obstacle = process_find_obstacle && !service_ban() ? process_find_obstacle() : REASON_NONE;

	if (obstacle)
		service_forbid(obstacle);
	if (!service_ban())
		linker_load_ahead(load_transports);
	process_count_thread();
	/* Registered this late, it runs before the destructors of whatever the service thread loads. */
	if (!atomic_exchange(&exit_hooked, true) && atexit(process_exit))
		exit_hooked = false;
}

static const struct stream_owner owner = {
	.engage = watches_engage,
	.waits_on_anchor = watches_wait_on_anchor,
	.is_contested = watches_are_contested,
	.disengage = watches_disengage,
	.notify = watches_notify,
	.invited = invitation_hear,
	.free = files_free_socket,
	.service_wanted = on_service_wanted,
	.service_ended = poll_close_spares,
};

/* Every program of a host may read the file, and most have nothing to do with sockets. */
static bool is_for_stderr(const char *text)
{
	return *text && (!settings_blame_file(text) || settings.log || settings.require);
}

void engine_start(void)
{
	static _Atomic bool started;
	char error[SETTINGS_ERROR_SIZE];
	int saved = errno;

	if (atomic_exchange(&started, true))
		return;
	libc_resolve_all();
	service_list_start(&owner);
	upgrade_start();
	bool valid = settings_load(error, sizeof error);

	status_table_start(valid ? NULL : error);
	if (is_for_stderr(settings.warning))
		log_alert(NULL, "%s", settings.warning);
	if (!valid && is_for_stderr(error))
		log_alert(NULL, "%s; staying on kernel TCP", error);
	if (off_switch_persists() && off_switch_set(0, true))
		service_forbid(REASON_SWITCHED_OFF);
	if (valid && process_watch_threads() && process_watch_forks()) {
		process_count_thread();
		table_adopt_process();
		table_open = true;
	}
	errno = saved;
}

__attribute__((destructor)) static void engine_stop(void)
{
	process_exit();
}
