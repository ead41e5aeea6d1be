from warmpix.cli import doctor

PROGRAMS = tuple(doctor.PROGRAMS.values())
