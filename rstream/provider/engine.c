/* Progress across all the core domains of a fabric, the requests and events that come of it, and waiting. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/provider/provider.h"

int carrier_open(struct rstream_fabric *fabric, const struct fi_info *info, struct carrier **opened)
{
	struct fi_info *core = info_find_core(info);

	if (!core)
		return -FI_EADDRNOTAVAIL;

	struct carrier *carrier = calloc(1, sizeof *carrier);

	if (!carrier) {
		fi_freeinfo(core);
		return -FI_ENOMEM;
	}

	int error = domain_open(&carrier->domain, &linked_library, core, fabric->wait_set);

	if (error) {
		free(carrier);
		return error;
	}
	carrier->users = 1;
	TAILQ_INSERT_TAIL(&fabric->carriers, carrier, in_fabric);
	*opened = carrier;
	return 0;
}

void carrier_release(struct rstream_fabric *fabric, struct carrier *carrier)
{
	if (!carrier || --carrier->users)
		return;
	TAILQ_REMOVE(&fabric->carriers, carrier, in_fabric);
	domain_close(&carrier->domain);
	free(carrier);
}

/* Takes over `info`. With an error, which is negative, the event goes to the error queue. */
static void post_event(struct rstream_event_queue *queue, uint32_t kind, struct fid *fid, struct fi_info *info,
		       int error)
{
	struct rstream_event *event = malloc(sizeof *event);

	if (event) {
		*event = (struct rstream_event){ .kind = kind, .error = error, .fid = fid, .info = info };
		TAILQ_INSERT_TAIL(&queue->events, event, in_queue);
	} else {
		fi_freeinfo(info);
		queue->overrun = true;
	}
	waiter_wake(&queue->waiter);
}

struct rstream_request *request_find(struct rstream_fabric *fabric, const struct fid *handle)
{
	struct rstream_request *request;

	TAILQ_FOREACH(request, &fabric->requests, in_fabric)
		if (&request->fid == handle)
			break;
	return request;
}

void request_free(struct rstream_fabric *fabric, struct rstream_request *request)
{
	TAILQ_REMOVE(&fabric->requests, request, in_fabric);
	fi_freeinfo(request->core_info);
	free(request);
}

void request_reject(struct rstream_fabric *fabric, struct rstream_request *request)
{
	fi_reject(request->carrier->domain.passive, request->core_info->handle, NULL, 0);
	request_free(fabric, request);
}

static struct fi_info *describe_request(const struct rstream_listener *listener, struct rstream_request *request)
{
	struct fi_info *info = fi_dupinfo(listener->info);
	union address peer;

	if (!info)
		return NULL;
	info->handle = &request->fid;
	if (address_parse(&peer, request->core_info->dest_addr, request->core_info->dest_addrlen))
		library_store_address(&linked_library, &peer, &info->dest_addr, &info->dest_addrlen);
	return info;
}

static void take_request(struct rstream_listener *listener, const struct domain_event *event)
{
	struct rstream_request *request = calloc(1, sizeof *request);
	struct fi_info *info;

	if (!request) {
		fi_reject(listener->carrier->domain.passive, event->request->handle, NULL, 0);
		fi_freeinfo(event->request);
		return;
	}
	request->fid.fclass = FI_CLASS_CONNREQ;
	request->carrier = listener->carrier;
	request->core_info = event->request;
	TAILQ_INSERT_TAIL(&listener->fabric->requests, request, in_fabric);
	if (!greeting_decode(&request->greeting, event->data, event->length) &&
	    (info = describe_request(listener, request)))
		post_event(listener->events, FI_CONNREQ, &listener->fid.fid, info, 0);
	else
		request_reject(listener->fabric, request);
}

static void report_change(struct rstream_connection *connection)
{
	struct endpoint *endpoint = &connection->endpoint;
	struct fid *fid = &connection->fid.fid;

	/* A word from the peer shows that it was connected, even if its farewell overtook that event. */
	if (!connection->told_up && (endpoint->state == LINK_UP || endpoint->window.peer_has_left)) {
		connection->told_up = true;
		post_event(connection->events, FI_CONNECTED, fid, NULL, 0);
	}
	if (!connection->told_end && endpoint->state > LINK_UP) {
		/* Cancelled receives may tell of a rejection before the core's event does. */
		int error = endpoint->error == -FI_ECONNRESET ? -FI_ECONNREFUSED : endpoint->error;

		connection->told_end = true;
		/* This answers a farewell. */
		if (endpoint->out)
			fi_shutdown(endpoint->out, 0);
		post_event(connection->events, FI_SHUTDOWN, fid, NULL, connection->told_up ? 0 : error);
	}
	if (connection->told_end || data_is_ready(connection))
		waiter_wake(&connection->waiter);
}

static void report_changes(struct domain *domain)
{
	for (struct endpoint *endpoint; (endpoint = transfer_next_changed(domain));)
		report_change(container_of(endpoint, struct rstream_connection, endpoint));
}

static void serve_events(struct carrier *carrier)
{
	struct domain_event event;

	while (domain_next_event(&carrier->domain, &event)) {
		if (event.kind != DOMAIN_REQUEST)
			endpoint_dispatch(&carrier->domain, &event);
		else if (carrier->listener)
			take_request(carrier->listener, &event);
		else
			fi_freeinfo(event.request);
		report_changes(&carrier->domain);
	}
}

void engine_progress(struct rstream_fabric *fabric, bool with_events)
{
	struct carrier *carrier;

	TAILQ_FOREACH(carrier, &fabric->carriers, in_fabric) {
		if (with_events)
			serve_events(carrier);
		transfer_progress(&carrier->domain);
		report_changes(&carrier->domain);
	}
}

bool engine_may_sleep(struct rstream_fabric *fabric)
{
	struct carrier *carrier;

	engine_progress(fabric, true);
	TAILQ_FOREACH(carrier, &fabric->carriers, in_fabric)
		if (!TAILQ_EMPTY(&carrier->domain.refused) || !domain_may_sleep(&carrier->domain))
			return false;
	return true;
}

static int open_waiter(struct rstream_fabric *fabric, struct rstream_waiter *waiter)
{
	struct epoll_event event = { .events = EPOLLIN };

	waiter->open = true;
	waiter->set = epoll_create1(EPOLL_CLOEXEC);
	waiter->doorbell = waiter->set < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (waiter->doorbell >= 0 && !epoll_ctl(waiter->set, EPOLL_CTL_ADD, waiter->doorbell, &event) &&
	    !epoll_ctl(waiter->set, EPOLL_CTL_ADD, fabric->wait_set, &event))
		return 0;

	int error = -errno;

	waiter_close(waiter);
	return error;
}

static int waiter_get_fd(struct rstream_fabric *fabric, struct rstream_waiter *waiter, int *fd)
{
	int error = waiter->open ? 0 : open_waiter(fabric, waiter);

	if (!error)
		*fd = waiter->set;
	return error;
}

bool engine_wait(struct rstream_fabric *fabric, struct rstream_waiter *waiter, uint64_t deadline)
{
	struct pollfd wait = { .fd = -1, .events = POLLIN };
	uint64_t left = clock_left(deadline);

	if (!left)
		return false;
	if (waiter_get_fd(fabric, waiter, &wait.fd))
		left = least(left, MILLISECOND);
	waiter_arm(waiter);

	struct timespec timeout = clock_timespec(engine_may_sleep(fabric) ? least(left, 1000 * SECOND) : 0);

	pthread_mutex_unlock(&fabric->lock);
	ppoll(&wait, 1, &timeout, NULL);
	pthread_mutex_lock(&fabric->lock);
	return true;
}

int waiter_control(struct rstream_fabric *fabric, struct rstream_waiter *waiter, int command, int *fd)
{
	if (command != FI_GETWAIT)
		return -FI_ENOSYS;
	pthread_mutex_lock(&fabric->lock);
	int error = waiter_get_fd(fabric, waiter, fd);

	pthread_mutex_unlock(&fabric->lock);
	return error;
}

void waiter_arm(struct rstream_waiter *waiter)
{
	if (waiter->rung)
		eventfd_read(waiter->doorbell, &(eventfd_t){ 0 });
	waiter->rung = false;
	waiter->armed = waiter->open;
}

void waiter_wake(struct rstream_waiter *waiter)
{
	if (waiter->armed)
		waiter->rung = !eventfd_write(waiter->doorbell, 1);
	waiter->armed = false;
}

void waiter_close(struct rstream_waiter *waiter)
{
	if (waiter->open && waiter->set >= 0)
		close(waiter->set);
	if (waiter->open && waiter->doorbell >= 0)
		close(waiter->doorbell);
	*waiter = (struct rstream_waiter){ 0 };
}
