"""What a rank and its stand-in say to each other. runtime/common/wire.h is the other half."""

import struct

CALL = struct.Struct("<IHBB6Q6I6I")
MESSAGE = struct.Struct("<IIqq")
REPLY, READY, SIGNAL = range(3)

EXIT, UNSERVED, CANCEL, CLOSE, WATCH, LOAD, INTERFACES, FORK = range(1000, 1008)
READ_WINDOW, WRITE_WINDOW, REPEAT, FLUSH, STAT_NAMES = range(1008, 1013)
BLOCKS, OPENS, BOXED = 1, 2, 4

BOXES_AT, BOX_SIZE, BOX_HEAD = 8 << 20, 16384, 8

LARGEST_BUFFER = 1 << 20
STAT_SIZE = 144
SIGNAL_SIZE = 128
