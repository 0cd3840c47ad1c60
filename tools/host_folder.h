/* HOST_FOLDER, which every user's programs look into for the settings, the key and the lasting switch. */
#pragma once

#include "rstream/base/settings.h"

/* Makes it open to all, whatever the umask, unless it exists. Returns 0 or a negative errno. */
int host_folder_make(void);
/* Whether it exists, and keeps some users out. */
bool host_folder_is_closed(void);
