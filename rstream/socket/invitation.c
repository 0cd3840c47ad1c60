#include "rstream/socket/invitation.h"

#include <string.h>

#include "rstream/peer/peer.h"
#include "rstream/socket/process.h"
#include "rstream/socket/table.h"

static int send_locked(struct stream *stream, const void *value)
{
	struct message message = { .type = MESSAGE_INVITATION, .to = stream->attachment.peer_handle, .bytes = { 0 } };

	if (!stream_is_engaged(stream) || !stream->attachment.peer || !message.to)
		return -EAGAIN;
	memcpy(&message.iomap, value, sizeof message.iomap);
	peer_send(stream->attachment.peer, &message);
	return 0;
}

/* Neither call claims the stream, which a relative may be using. */
int invitation_send(int fd, const void *value, socklen_t length)
{
	int result = -EINVAL;

	if (value && length == sizeof(struct iomap_invitation))
		GUARDED_STREAM(stream, fd, result = send_locked(stream, value));
	return result;
}

int invitation_get(int fd, void *value, const socklen_t *length)
{
	struct iomap_invitation invitation = { 0 };

	if (!value || !length || *length != sizeof invitation)
		return -EINVAL;
	GUARDED_STREAM(stream, fd, invitation = sock_of(stream)->invitation);
	if (!invitation.port)
		return -EAGAIN;
	memcpy(value, &invitation, sizeof invitation);
	return 0;
}

void invitation_hear(struct stream *stream, const struct iomap_invitation *invitation)
{
	sock_of(stream)->invitation = *invitation;
}
