#include "util/api/counter.h"

#include "util/api/object.h"

struct counter_wish {
	const struct counter *counter;
	uint64_t threshold, errors;
};

static struct counter *from_fid(struct fid_cntr *fid)
{
	return owner_of(fid, struct counter, fid);
}

struct counter *counter_of(struct fid *fid, const struct provider_domain *domain)
{
	struct counter *counter = fid && fid->fclass == FI_CLASS_CNTR ? owner_of(fid, struct counter, fid.fid) : NULL;

	return counter && counter->domain == domain ? counter : NULL;
}

void counter_changed(struct counter *counter)
{
	struct provider_domain *domain = counter->domain;

	counter->unread = true;
	waiter_ring(counter->source.waiter);
	if (!list_empty(&domain->triggers))
		task_schedule(&domain->fabric->loop, &domain->fire);
}

void counter_complete(struct counter *counter, int error)
{
	if (!counter)
		return;
	++*(error ? &counter->errors : &counter->value);
	counter->completions++;
	counter_changed(counter);
}

static uint64_t read_field(struct counter *counter, const uint64_t *field)
{
	struct loop *loop = &counter->domain->fabric->loop;
	uint64_t value;

	loop_lock(loop);
	loop_progress(loop);
	value = *field;
	counter->unread = false;
	loop_unlock(loop);
	return value;
}

static int change_field(struct counter *counter, uint64_t *field, uint64_t value, bool adding)
{
	loop_lock(&counter->domain->fabric->loop);
	*field = adding ? *field + value : value;
	counter_changed(counter);
	loop_unlock(&counter->domain->fabric->loop);
	return 0;
}

static uint64_t read_value(struct fid_cntr *fid)
{
	return read_field(from_fid(fid), &from_fid(fid)->value);
}

static uint64_t read_errors(struct fid_cntr *fid)
{
	return read_field(from_fid(fid), &from_fid(fid)->errors);
}

static int add_value(struct fid_cntr *fid, uint64_t value)
{
	return change_field(from_fid(fid), &from_fid(fid)->value, value, true);
}

static int set_value(struct fid_cntr *fid, uint64_t value)
{
	return change_field(from_fid(fid), &from_fid(fid)->value, value, false);
}

static int add_errors(struct fid_cntr *fid, uint64_t value)
{
	return change_field(from_fid(fid), &from_fid(fid)->errors, value, true);
}

static int set_errors(struct fid_cntr *fid, uint64_t value)
{
	return change_field(from_fid(fid), &from_fid(fid)->errors, value, false);
}

static bool wish_met(void *argument)
{
	const struct counter_wish *wish = argument;

	return wish->counter->value >= wish->threshold || wish->counter->errors != wish->errors;
}

static int wait_for_value(struct fid_cntr *fid, uint64_t threshold, int timeout)
{
	struct counter *counter = from_fid(fid);
	struct counter_wish wish = { counter, threshold, 0 };
	int error;

	loop_lock(&counter->domain->fabric->loop);
	wish.errors = counter->errors;
	error = waiter_block(counter->source.waiter, timeout, wish_met, &wish);
	if (!error && counter->value < threshold)
		error = -FI_EAVAIL;
	loop_unlock(&counter->domain->fabric->loop);
	return error;
}

/* Each change is news once. */
static bool has_news(struct wait_source *source)
{
	struct counter *counter = owner_of(source, struct counter, source);
	bool unread = counter->unread;

	counter->unread = false;
	return unread;
}

static int control_counter(struct fid *fid, int command, void *argument)
{
	return source_control(&owner_of(fid, struct counter, fid.fid)->source, command, argument);
}

static int close_counter(struct fid *fid)
{
	struct counter *counter = owner_of(fid, struct counter, fid.fid);

	if (fabric_release(counter->domain->fabric, &counter->domain->users, &counter->users))
		return -FI_EBUSY;
	source_close(&counter->source);
	free(counter);
	return 0;
}

static struct fi_ops object_ops = OBJECT_OPS(close_counter, object_no_bind, control_counter);

static struct fi_ops_cntr counter_ops = {
	.size = sizeof(struct fi_ops_cntr),
	.read = read_value,
	.readerr = read_errors,
	.add = add_value,
	.set = set_value,
	.wait = wait_for_value,
	.adderr = add_errors,
	.seterr = set_errors,
};

int counter_open(struct fid_domain *fid, struct fi_cntr_attr *attr, struct fid_cntr **result, void *context)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid);
	struct counter *counter;
	int error;

	if (!attr || attr->flags)
		return -FI_EINVAL;
	if (attr->events != FI_CNTR_EVENTS_COMP)
		return -FI_ENOSYS;
	counter = calloc(1, sizeof(*counter));
	if (!counter)
		return -FI_ENOMEM;
	counter->fid = (struct fid_cntr){ { FI_CLASS_CNTR, context, &object_ops }, &counter_ops };
	counter->domain = domain;
	error = source_open(&counter->source, domain->fabric, attr->wait_obj, attr->wait_set, has_news);
	if (error) {
		free(counter);
		return error;
	}
	fabric_hold(domain->fabric, &domain->users);
	*result = &counter->fid;
	return 0;
}
