#include "../common/util.c"
