/* glibc 2.32 replaced the table of error messages with this function. */
#include <stddef.h>

#include "compat/versions.h"

extern const char *const old_messages[];
extern const int old_message_count;
OLD_SYMBOL(old_messages, _sys_errlist, "GLIBC_2.12");
OLD_SYMBOL(old_message_count, _sys_nerr, "GLIBC_2.12");

const char *strerrordesc_np(int error);

const char *strerrordesc_np(int error)
{
	return error >= 0 && error < old_message_count ? old_messages[error] : NULL;
}
