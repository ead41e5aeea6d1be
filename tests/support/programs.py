from warmpix.decoder.layout import PROGRAM
from warmpix.device.transfers import GATHER

PROGRAMS = (PROGRAM, GATHER)
