#include "util/api/trigger.h"

#include "util/api/counter.h"

#include <rdma/fi_trigger.h>

struct trigger {
	struct list link;
	struct counter *watched;
	uint64_t threshold;
	const struct fi_deferred_work *work;
	struct provider_endpoint *endpoint; /* NULL when the work changes `request.counter` instead */
	struct transfer_request request;
	uint64_t amount;
	bool adding;
};

static void destroy(struct trigger *trigger)
{
	list_remove(&trigger->link);
	trigger->watched->users--;
	if (trigger->request.counter)
		trigger->request.counter->users--;
	free(trigger);
}

static void run(struct trigger *trigger)
{
	struct counter *counter = trigger->request.counter;
	int error;

	if (!trigger->endpoint) {
		counter->value = trigger->amount + (trigger->adding ? counter->value : 0);
		counter_changed(counter);
		return;
	}
	error = request_start(trigger->endpoint, &trigger->request);
	if (error)
		request_fail(trigger->endpoint, &trigger->request, -error);
}

/* Deferred work counts failures too. */
static bool is_due(const struct trigger *trigger)
{
	return trigger->watched->value + (trigger->work ? trigger->watched->errors : 0) >= trigger->threshold;
}

static void fire(struct task *task)
{
	struct provider_domain *domain = owner_of(task, struct provider_domain, fire);

	list_for_each(node, &domain->triggers) {
		struct trigger *trigger = owner_of(node, struct trigger, link);

		if (is_due(trigger)) {
			run(trigger);
			destroy(trigger);
		}
	}
}

void trigger_init(struct provider_domain *domain)
{
	list_init(&domain->triggers);
	task_init(&domain->fire, fire);
}

static int enqueue(struct provider_domain *domain, const struct trigger *model)
{
	struct list *place = &domain->triggers;
	struct trigger *trigger;

	if (!model->watched)
		return -FI_EINVAL;
	if (model->request.flags & FI_INJECT)
		return -FI_EBADFLAGS;
	trigger = malloc(sizeof(*trigger));
	if (!trigger)
		return -FI_ENOMEM;
	*trigger = *model;
	trigger->request.triggered = true;
	trigger->watched->users++;
	if (trigger->request.counter)
		trigger->request.counter->users++;
	while (place->previous != &domain->triggers &&
	       owner_of(place->previous, struct trigger, link)->threshold > trigger->threshold)
		place = place->previous;
	list_append(place, &trigger->link);
	task_schedule(&domain->fabric->loop, &domain->fire);
	return 0;
}

static struct counter *find_counter(struct fid_cntr *fid, const struct provider_domain *domain)
{
	return fid ? counter_of(&fid->fid, domain) : NULL;
}

int trigger_add(struct provider_endpoint *endpoint, const struct transfer_request *request)
{
	const struct fi_triggered_context *context = request->context;
	struct trigger trigger = { .endpoint = endpoint, .request = *request };

	if (!endpoint->domain->fabric->transport->extended)
		return -FI_EBADFLAGS;
	if (!context || context->event_type != FI_TRIGGER_THRESHOLD)
		return -FI_EINVAL;
	trigger.watched = find_counter(context->trigger.threshold.cntr, endpoint->domain);
	trigger.threshold = context->trigger.threshold.threshold;
	return enqueue(endpoint->domain, &trigger);
}

void trigger_cancel(struct provider_endpoint *endpoint, void *context)
{
	list_for_each(node, &endpoint->domain->triggers) {
		struct trigger *trigger = owner_of(node, struct trigger, link);

		if (trigger->endpoint == endpoint && trigger->request.context == context) {
			request_fail(endpoint, &trigger->request, FI_ECANCELED);
			destroy(trigger);
			return;
		}
	}
}

void trigger_forget(struct provider_endpoint *endpoint)
{
	list_for_each(node, &endpoint->domain->triggers) {
		struct trigger *trigger = owner_of(node, struct trigger, link);

		if (trigger->endpoint == endpoint)
			destroy(trigger);
	}
}

/* Returns the endpoint that the work names, or NULL if it is not valid. */
static struct fid_ep *build_request(struct transfer_request *request, const struct fi_deferred_work *work)
{
	enum fi_op_type type = work->op_type;
	struct fi_op_fetch_atomic *fetch = work->op.fetch_atomic;
	struct fi_op_compare_atomic *compare = work->op.compare_atomic;
	bool built = false;

	if (type == FI_OP_SEND || type == FI_OP_RECV)
		built = request_for_message(request, &work->op.msg->msg, work->op.msg->flags, type == FI_OP_RECV);
	else if (type == FI_OP_TSEND || type == FI_OP_TRECV)
		built = request_for_tagged(request, &work->op.tagged->msg, work->op.tagged->flags, type == FI_OP_TRECV);
	else if (type == FI_OP_READ || type == FI_OP_WRITE)
		built = request_for_rma(request, &work->op.rma->msg, work->op.rma->flags,
					type == FI_OP_READ ? FRAME_READ : FRAME_WRITE);
	else if (type == FI_OP_ATOMIC)
		built = request_for_atomic(request, &work->op.atomic->msg, NULL, NULL, work->op.atomic->flags);
	else if (type == FI_OP_FETCH_ATOMIC)
		built = request_for_atomic(request, &fetch->msg, &fetch->fetch, NULL, fetch->flags);
	else if (type == FI_OP_COMPARE_ATOMIC)
		built = request_for_atomic(request, &compare->msg, &compare->fetch, &compare->compare, compare->flags);
	/* Each of these structures starts with its endpoint. */
	return built ? *(struct fid_ep **)(void *)work->op.msg : NULL;
}

static int queue_work(struct provider_domain *domain, const struct fi_deferred_work *work)
{
	struct trigger trigger = { .watched = find_counter(work->triggering_cntr, domain),
				   .threshold = work->threshold,
				   .work = work };
	struct fid_ep *fid;
	int error;

	if (work->op_type == FI_OP_CNTR_SET || work->op_type == FI_OP_CNTR_ADD) {
		trigger.request.counter = find_counter(work->op.cntr->cntr, domain);
		trigger.amount = work->op.cntr->value;
		trigger.adding = work->op_type == FI_OP_CNTR_ADD;
		return trigger.request.counter && !work->completion_cntr ? enqueue(domain, &trigger) : -FI_EINVAL;
	}
	fid = build_request(&trigger.request, work);
	if (!fid || endpoint_of(fid)->domain != domain)
		return -FI_EINVAL;
	trigger.endpoint = endpoint_of(fid)->real;
	trigger.request.deferred = true;
	trigger.request.counter = find_counter(work->completion_cntr, domain);
	if (work->completion_cntr && !trigger.request.counter)
		return -FI_EINVAL;
	error = request_check(trigger.endpoint, &trigger.request);
	return error ? error : enqueue(domain, &trigger);
}

/* Without `work`, all that waits for `counter`; without that either, all. */
static bool drop_work(struct provider_domain *domain, const struct fi_deferred_work *work,
		      const struct counter *counter)
{
	bool found = false;

	list_for_each(node, &domain->triggers) {
		struct trigger *trigger = owner_of(node, struct trigger, link);

		if (work ? trigger->work == work : trigger->work && (!counter || trigger->watched == counter)) {
			destroy(trigger);
			found = true;
		}
	}
	return found;
}

int trigger_control(struct provider_domain *domain, int command, void *argument)
{
	const struct fi_deferred_work *work = argument;
	int error = 0;

	loop_lock(&domain->fabric->loop);
	if (command == FI_FLUSH_WORK)
		drop_work(domain, NULL, work ? find_counter(work->triggering_cntr, domain) : NULL);
	else if (command != FI_QUEUE_WORK && command != FI_CANCEL_WORK)
		error = -FI_ENOSYS;
	else if (!work || !work->op.msg)
		error = -FI_EINVAL;
	else if (command == FI_QUEUE_WORK)
		error = queue_work(domain, work);
	else if (!drop_work(domain, work, NULL))
		error = -FI_ENOENT;
	loop_unlock(&domain->fabric->loop);
	return error;
}
