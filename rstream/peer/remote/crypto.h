#include "rstream/peer/remote/key.h"
