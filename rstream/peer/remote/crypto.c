#include "rstream/base/crypto.h"
