from warmpix.decoder.layout import PROGRAM
from warmpix.device.transfers import GATHER
from warmpix.transform import cuda

PROGRAMS = (PROGRAM, GATHER, cuda.PROGRAM)
