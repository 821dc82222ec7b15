"""What a rank and its stand-in say to each other. runtime/common/wire.h is the other half."""

import struct

CALL = struct.Struct("<IHBB6Q6I6I")
MESSAGE = struct.Struct("<IIqq")
REPLY, READY, SIGNAL = range(3)

EXIT, UNSERVED, CANCEL, CLOSE, WATCH, LOAD, INTERFACES, FORK = range(1000, 1008)
READ_WINDOW, WRITE_WINDOW = range(1008, 1010)
BLOCKS, OPENS = 1, 2

LARGEST_BUFFER = 1 << 20
STAT_SIZE = 144
SIGNAL_SIZE = 128
