#include "util/api/poll_set.h"

#include "util/api/completion_queue.h"
#include "util/api/counter.h"
#include "util/api/object.h"

struct poll_set {
	struct fid_poll fid;
	struct provider_domain *domain;
	struct list members;
	unsigned count;
};

struct member {
	struct list link;
	struct fid *fid;
	struct completion_queue *queue; /* or */
	struct counter *counter;
	uint64_t seen;
};

static bool is_ready(struct member *member)
{
	uint64_t seen = member->seen;

	if (member->queue)
		return member->queue->count;
	member->seen = member->counter->completions;
	return member->seen != seen;
}

static unsigned *users_of(const struct member *member)
{
	return member->queue ? &member->queue->users : &member->counter->users;
}

/* Members go to the back as they are seen, so that a short array starves none. */
static int poll_members(struct fid_poll *fid, void **contexts, int count)
{
	struct poll_set *set = owner_of(fid, struct poll_set, fid);
	struct loop *loop = &set->domain->fabric->loop;
	int found = 0;

	loop_lock(loop);
	loop_progress(loop);
	for (unsigned i = 0; i < set->count && found < count; i++) {
		struct member *member = owner_of(list_pop(&set->members), struct member, link);

		list_append(&set->members, &member->link);
		if (is_ready(member))
			contexts[found++] = member->fid->context;
	}
	loop_unlock(loop);
	return found;
}

static int add_member(struct fid_poll *fid, struct fid *subject, uint64_t flags)
{
	struct poll_set *set = owner_of(fid, struct poll_set, fid);
	struct member wanted = { .fid = subject, .counter = counter_of(subject, set->domain) }, *member;

	if (subject->fclass == FI_CLASS_CQ)
		wanted.queue = owner_of(subject, struct completion_queue, fid.fid);
	if (wanted.queue ? wanted.queue->domain != set->domain : !wanted.counter)
		return -FI_EINVAL;
	member = malloc(sizeof(*member));
	if (!member)
		return -FI_ENOMEM;
	*member = wanted;
	loop_lock(&set->domain->fabric->loop);
	++*users_of(member);
	list_append(&set->members, &member->link);
	set->count++;
	loop_unlock(&set->domain->fabric->loop);
	return 0;
}

static void drop_member(struct poll_set *set, struct member *member)
{
	--*users_of(member);
	list_remove(&member->link);
	set->count--;
	free(member);
}

/* NULL removes them all. */
static int remove_member(struct fid_poll *fid, struct fid *subject, uint64_t flags)
{
	struct poll_set *set = owner_of(fid, struct poll_set, fid);
	int error = -FI_ENOENT;

	loop_lock(&set->domain->fabric->loop);
	list_for_each(node, &set->members) {
		struct member *member = owner_of(node, struct member, link);

		if (!subject || member->fid == subject) {
			drop_member(set, member);
			error = 0;
		}
	}
	loop_unlock(&set->domain->fabric->loop);
	return error;
}

static int close_set(struct fid *fid)
{
	struct poll_set *set = owner_of(fid, struct poll_set, fid.fid);

	remove_member(&set->fid, NULL, 0);
	fabric_release(set->domain->fabric, &set->domain->users, &set->count);
	free(set);
	return 0;
}

static struct fi_ops object_ops = OBJECT_OPS(close_set, object_no_bind, object_no_control);

static struct fi_ops_poll poll_ops = {
	.size = sizeof(struct fi_ops_poll),
	.poll = poll_members,
	.poll_add = add_member,
	.poll_del = remove_member,
};

int poll_set_open(struct fid_domain *fid, struct fi_poll_attr *attr, struct fid_poll **result)
{
	struct provider_domain *domain = owner_of(fid, struct provider_domain, fid);
	struct poll_set *set;

	if (attr && attr->flags)
		return -FI_EBADFLAGS;
	set = calloc(1, sizeof(*set));
	if (!set)
		return -FI_ENOMEM;
	set->fid = (struct fid_poll){ { FI_CLASS_POLL, NULL, &object_ops }, &poll_ops };
	set->domain = domain;
	list_init(&set->members);
	fabric_hold(domain->fabric, &domain->users);
	*result = &set->fid;
	return 0;
}
