#include "rstream/base/crypto.c"
