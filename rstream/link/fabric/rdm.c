#include "rstream/link/fabric/rdm.h"

#include <endian.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <string.h>
#include <sys/mman.h>

#include "rstream/base/sys.h"

struct rdm_header {
	uint8_t proof[GREETING_TOKEN_SIZE];
	uint32_t serial, word;
};

/* The slots for receiving come first, and those for sending behind them. */
enum { ALL_SLOTS = 2 * RDM_SLOTS, SLOTS_SIZE = ALL_SLOTS * RDM_SLOT_SIZE };

struct rdm {
	struct domain *domain;
	struct rdm_terms terms;
	struct fid_ep *ep;
	struct fid_av *av;
	struct fid_mr *region;
	void *descriptor;
	uint8_t *slots;
	struct card own;
	fi_addr_t peer;
	size_t longest;
	uint32_t sent, taken; /* the serial numbers that come next */
	uint64_t idle, posted; /* by slot. One that is in neither holds a message that waits its turn */
	struct {
		uint16_t slot, length; /* the length is 0 until it has come */
	} arrived[RDM_SLOTS]; /* by serial number */
	struct fi_context2 contexts[ALL_SLOTS];
};

static uint64_t bit(size_t slot)
{
	return UINT64_C(1) << slot;
}

static uint8_t *slot_at(const struct rdm *rdm, size_t slot)
{
	return rdm->slots + slot * RDM_SLOT_SIZE;
}

static void close_endpoint(struct rdm *rdm)
{
	/* Providers differ on which goes first, an endpoint or the region that is bound to it. */
	bool is_busy = rdm->ep && fi_close(&rdm->ep->fid) == -FI_EBUSY;

	if (rdm->region)
		fi_close(&rdm->region->fid);
	if (is_busy)
		fi_close(&rdm->ep->fid);
}

static int open_endpoint(struct rdm *rdm)
{
	struct domain *domain = rdm->domain;
	struct fi_info *info = domain->info;
	union address local = domain->local;
	struct fid_ep *ep;
	int error;

	address_set_port(&local, rdm->terms.port);
	if (library_has_ip(info) &&
	    !library_store_address(&domain->library, &local, &info->src_addr, &info->src_addrlen))
		return -ENOBUFS;
	if ((error = fi_endpoint(domain->fid, info, &ep, NULL)))
		return error;
	rdm->ep = ep;
	if ((error = fi_ep_bind(ep, &rdm->av->fid, 0)) ||
	    (error = fi_ep_bind(ep, &rdm->terms.cq->fid, FI_TRANSMIT | FI_RECV)))
		return error;
	return fi_enable(ep);
}

static int register_slots(struct rdm *rdm)
{
	int mode = rdm->domain->info->domain_attr->mr_mode, error;
	struct fid_mr *region;

	if (!(mode & FI_MR_LOCAL))
		return 0;
	if ((error = fi_mr_reg(rdm->domain->fid, rdm->slots, SLOTS_SIZE, FI_SEND | FI_RECV, 0, ++rdm->domain->last_key,
			       0, &region, NULL)))
		return error;
	rdm->region = region;
	if (mode & FI_MR_ENDPOINT && ((error = fi_mr_bind(region, &rdm->ep->fid, 0)) || (error = fi_mr_enable(region))))
		return error;
	rdm->descriptor = fi_mr_desc(region);
	return 0;
}

static int start(struct rdm *rdm)
{
	const struct fi_info *info = rdm->domain->info;
	struct fi_av_attr attributes = { .type = info->domain_attr->av_type, .count = 1 };
	size_t length = sizeof rdm->own.name;
	struct fid_av *av;
	int error = fi_av_open(rdm->domain->fid, &attributes, &av, NULL);

	if (error)
		return error;
	rdm->av = av;
	if ((error = open_endpoint(rdm)) || (error = register_slots(rdm)) ||
	    (error = fi_getname(&rdm->ep->fid, rdm->own.name, &length)))
		return error;
	if (length > sizeof rdm->own.name)
		return -FI_ETOOSMALL;
	rdm->own.version = CARD_VERSION;
	rdm->own.receives = rdm->terms.receives;
	rdm->own.name_length = length;
	rdm->own.longest = least(RDM_SLOT_SIZE, info->ep_attr->max_msg_size);
	rdm->own.protocol = info->ep_attr->protocol;
	rdm->own.address_format = info->addr_format;
	error = rdm_post_receives(rdm);
	return error == -FI_EAGAIN ? 0 : error;
}

int rdm_open(struct rdm **opened, struct domain *domain, const struct rdm_terms *terms)
{
	struct rdm *rdm = domain->library.calloc(1, sizeof *rdm);

	if (rdm)
		rdm->slots = mmap(NULL, SLOTS_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (!rdm || rdm->slots == MAP_FAILED) {
		domain->library.free(rdm);
		return -ENOBUFS;
	}
	sys(madvise, rdm->slots, SLOTS_SIZE, MADV_DONTFORK);
	sys(madvise, rdm->slots, SLOTS_SIZE, MADV_DONTDUMP);
	rdm->domain = domain;
	rdm->terms = *terms;
	rdm->idle = (bit(terms->receives) - 1) | (bit(terms->sends) - 1) << RDM_SLOTS;

	int error = start(rdm);

	if (error)
		rdm_close(rdm);
	else
		*opened = rdm;
	return error;
}

void rdm_close(struct rdm *rdm)
{
	close_endpoint(rdm);
	if (rdm->av)
		fi_close(&rdm->av->fid);
	munmap(rdm->slots, SLOTS_SIZE);
	rdm->domain->library.free(rdm);
}

void rdm_write_card(const struct rdm *rdm, struct card *card)
{
	*card = rdm->own;
}

int rdm_meet(struct rdm *rdm, const struct card *card, const union address *host)
{
	_Alignas(max_align_t) uint8_t name[CARD_NAME_SIZE] = { 0 };
	union address named, peer = *host;

	if (card->protocol != rdm->own.protocol || card->address_format != rdm->own.address_format)
		return -ENETUNREACH;
	/* The provider reads as many bytes as its own names have. */
	if (card->name_length != rdm->own.name_length || card->longest < RDM_SMALLEST_SLOT)
		return -EPROTO;
	if (!library_has_ip(rdm->domain->info)) {
		memcpy(name, card->name, card->name_length);
	} else if (address_parse(&named, card->name, card->name_length) && address_port(&named)) {
		address_set_port(&peer, address_port(&named));
		memcpy(name, &peer, address_length(&peer));
	} else {
		return -EPROTO;
	}
	if (fi_av_insert(rdm->av, name, 1, &rdm->peer, 0, NULL) != 1)
		return -EHOSTUNREACH;
	rdm->longest = least(card->longest, rdm->own.longest) - sizeof(struct rdm_header);
	return 0;
}

size_t rdm_longest(const struct rdm *rdm)
{
	return rdm->longest;
}

static int count_posted(struct rdm *rdm, size_t slot, int error)
{
	if (!error) {
		rdm->idle &= ~bit(slot);
		rdm->posted |= bit(slot);
	}
	return error;
}

int rdm_send(struct rdm *rdm, const struct rdm_message *message)
{
	if (!(rdm->idle >> RDM_SLOTS))
		return -FI_EAGAIN;

	size_t slot = RDM_SLOTS + __builtin_ctzll(rdm->idle >> RDM_SLOTS);
	struct rdm_header *header = (struct rdm_header *)slot_at(rdm, slot);

	memcpy(header->proof, rdm->terms.own_proof, sizeof header->proof);
	header->serial = htobe32(rdm->sent);
	header->word = htobe32(message->word);
	memcpy(header + 1, message->bytes, message->length);

	int error = fi_send(rdm->ep, header, sizeof *header + message->length, rdm->descriptor, rdm->peer,
			    &rdm->contexts[slot]);

	rdm->sent += !error;
	return count_posted(rdm, slot, error);
}

int rdm_post_receives(struct rdm *rdm)
{
	int error = 0;

	while (!error && rdm->idle & (bit(RDM_SLOTS) - 1)) {
		size_t slot = __builtin_ctzll(rdm->idle);

		error = count_posted(rdm, slot,
				     fi_recv(rdm->ep, slot_at(rdm, slot), rdm->own.longest, rdm->descriptor,
					     FI_ADDR_UNSPEC, &rdm->contexts[slot]));
	}
	return error;
}

/* Takes the same time wherever the proofs differ. */
static bool is_from_peer(const struct rdm *rdm, const struct rdm_header *header)
{
	volatile uint8_t difference = 0;

	for (size_t i = 0; i < sizeof header->proof; i++)
		difference |= header->proof[i] ^ rdm->terms.peer_proof[i];
	return !difference;
}

int rdm_complete(struct rdm *rdm, void *context, size_t length, int error)
{
	size_t slot = ((uintptr_t)context - (uintptr_t)rdm->contexts) / sizeof *rdm->contexts;

	if (slot >= ALL_SLOTS || !(rdm->posted & bit(slot)) || (error && error != FI_ETRUNC))
		return -FI_ECONNRESET;
	rdm->posted &= ~bit(slot);

	const struct rdm_header *header = (const struct rdm_header *)slot_at(rdm, slot);

	/* Anybody on the fabric can send here, and a message may be late for an endpoint that had this name before. */
	if (slot >= RDM_SLOTS || error || length < sizeof *header || length > rdm->own.longest ||
	    !is_from_peer(rdm, header)) {
		rdm->idle |= bit(slot);
		return 0;
	}

	uint32_t serial = be32toh(header->serial);

	if (serial - rdm->taken >= rdm->terms.receives || rdm->arrived[serial % RDM_SLOTS].length)
		return -EPROTO;
	rdm->arrived[serial % RDM_SLOTS].slot = slot;
	rdm->arrived[serial % RDM_SLOTS].length = length;
	return 0;
}

bool rdm_take(struct rdm *rdm, struct rdm_message *message)
{
	size_t turn = rdm->taken % RDM_SLOTS, slot = rdm->arrived[turn].slot, length = rdm->arrived[turn].length;
	const struct rdm_header *header = (const struct rdm_header *)slot_at(rdm, slot);

	if (!length || !rdm->longest)
		return false;
	*message =
		(struct rdm_message){ be32toh(header->word), (const uint8_t *)(header + 1), length - sizeof *header };
	rdm->arrived[turn].length = 0;
	rdm->taken++;
	rdm->idle |= bit(slot);
	return true;
}
